//! One call, its operands and its right results, in a form that any back end can run.

use super::layers::Layer;
use crate::ops::{Activation, Conv2d, Gemm, Linear, LinearUpdate, Objective, Optimizer, Slices};
use crate::tensor::{DType, bf16, f16};

/// A call of a kernel. Each variant lists its inputs, and then its outputs. An optional tensor
/// that is not wanted is empty.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    /// A, B; C.
    Gemm(Gemm),
    /// x, weight, bias; y.
    ConvForward(Conv2d),
    /// dy, weight; dx.
    ConvInputGradient(Conv2d),
    /// x, dy; dw, db.
    ConvWeightGradient { op: Conv2d, accumulate: bool },
    /// x, weight, bias; y.
    LinearForward(Linear),
    /// x, weight, bias, y, dy; dx, dw, db.
    LinearBackward { op: Linear, accumulate: bool },
    /// dz, weight; dx.
    LinearInputGradient(Linear),
    /// The step and the rate, x, dz; weight, its state, bias, its state, dx.
    LinearUpdate(LinearUpdate),
    /// x; y.
    ActivationForward(Activation),
    /// Sums in `f32`; y.
    ActivateAndRound(Option<Activation>),
    /// y, dy; dz.
    ActivationGradientAtOutput(Activation),
    /// x, dy; dx.
    ActivationBackward(Activation),
    /// from; to.
    Convert,
    /// from; to.
    Transpose([usize; 2]),
    /// from; to.
    SplitColumns(Slices),
    /// from; to.
    JoinColumns(Slices),
    /// outputs, targets; gradient, tally.
    Loss(Objective),
    /// The step and the rate, then each tensor's gradients; each tensor's weights and state.
    Update(Optimizer),
    /// Batch norm, a pool or an add.
    Layer(Layer),
}

impl Call {
    /// The method that it calls.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Gemm(_) => "gemm",
            Self::ConvForward(_) => "conv2d_forward",
            Self::ConvInputGradient(_) => "conv2d_input_gradient",
            Self::ConvWeightGradient { .. } => "conv2d_weight_gradient",
            Self::LinearForward(_) => "linear_forward",
            Self::LinearBackward { .. } => "linear_backward",
            Self::LinearInputGradient(_) => "linear_input_gradient",
            Self::LinearUpdate(_) => "linear_update",
            Self::ActivateAndRound(_) => "activate_and_round",
            Self::ActivationGradientAtOutput(_) => "activation_gradient_at_output",
            Self::ActivationForward(_) => "activation_forward",
            Self::ActivationBackward(_) => "activation_backward",
            Self::Convert => "convert",
            Self::Transpose(_) => "transpose",
            Self::SplitColumns(_) => "split_columns",
            Self::JoinColumns(_) => "join_columns",
            Self::Loss(_) => "loss",
            Self::Update(_) => "update",
            Self::Layer(layer) => layer.name(),
        }
    }
}

/// Values that `dtype` holds exactly.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: &'static str,
    pub dtype: DType,
    pub values: Vec<f32>,
}

impl Tensor {
    pub fn new(name: &'static str, dtype: DType, values: impl IntoIterator<Item = f32>) -> Self {
        Self { name, dtype, values: values.into_iter().map(|value| stored(dtype, value)).collect() }
    }

    /// An output that must be written without being read.
    pub fn poisoned(name: &'static str, dtype: DType, len: usize) -> Self {
        Self { name, dtype, values: vec![f32::NAN; len] }
    }

    /// A changed copy.
    pub fn map(&self, function: impl Fn(f32) -> f32) -> Self {
        Self::new(self.name, self.dtype, self.values.iter().copied().map(function))
    }

    /// A copy for the reference, which runs in `f32`.
    pub fn widened(&self) -> Self {
        Self { dtype: if is_narrow(self.dtype) { DType::F32 } else { self.dtype }, ..self.clone() }
    }
}

/// An output's right values before they are rounded to its type, and how far off each may be.
#[derive(Clone, Debug)]
pub struct Expected {
    pub values: Vec<f32>,
    pub bounds: Vec<f32>,
}

impl Expected {
    /// Each value may be off by `bound(index, value)`.
    pub fn within(values: Vec<f32>, bound: impl Fn(usize, f32) -> f32) -> Self {
        let bounds = values.iter().enumerate().map(|(at, &value)| bound(at, value)).collect();
        Self { values, bounds }
    }

    pub fn exactly(values: Vec<f32>) -> Self {
        Self::within(values, |_, _| 0.0)
    }
}

#[derive(Clone, Debug)]
pub struct Job {
    pub call: Call,
    pub inputs: Vec<Tensor>,
    /// As they are before the call.
    pub outputs: Vec<Tensor>,
    pub expected: Vec<Expected>,
}

/// How activations are stored, and how a product rounds its operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arithmetic {
    pub name: &'static str,
    pub dtype: DType,
    pub tf32: bool,
}

impl Arithmetic {
    pub const F32: Self = Self { name: "f32", dtype: DType::F32, tf32: false };

    pub fn named(name: &str) -> crate::Result<Self> {
        let all = [
            Self::F32,
            Self { name: "tf32", dtype: DType::F32, tf32: true },
            Self { name: "f16", dtype: DType::F16, tf32: false },
            Self { name: "bf16", dtype: DType::Bf16, tf32: false },
        ];
        all.into_iter().find(|known| known.name == name).ok_or_else(|| {
            crate::Error::input(format!("unknown arithmetic {name:?}; use f32, tf32, f16 or bf16"))
        })
    }

    /// An operand as a product sees it. Ties go away from zero in tf32, and to even otherwise.
    pub fn factor(self, value: f32) -> f32 {
        /// The bits of an `f32`'s fraction that tf32 lacks.
        const DROPPED: u32 = (1 << 13) - 1;
        if self.tf32 && value.is_finite() {
            f32::from_bits((value.to_bits() + DROPPED / 2 + 1) & !DROPPED)
        } else {
            stored(self.dtype, value)
        }
    }
}

pub fn is_narrow(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::Bf16)
}

/// The nearest value of a type.
pub fn stored(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::Bf16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}
