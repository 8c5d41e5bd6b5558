//! The kernels' parameters. `scripts/bindings` makes this from `cuda/params.h`.

#![allow(dead_code, unsafe_code, clippy::undocumented_unsafe_blocks)]
#![allow(non_camel_case_types, non_upper_case_globals)]

pub const FORMAT_F32: u32 = 0;
pub const FORMAT_TF32: u32 = 1;
pub const FORMAT_F16: u32 = 2;
pub const FORMAT_BF16: u32 = 3;
pub const FORMAT_F64: u32 = 4;
pub const ACTIVATION_NONE: u32 = 0;
pub const ACTIVATION_RELU: u32 = 1;
pub const ACTIVATION_LEAKY_RELU: u32 = 2;
pub const ACTIVATION_SIGMOID: u32 = 3;
pub const LOSS_BCE_WITH_LOGITS: u32 = 0;
pub const LOSS_BCE: u32 = 1;
pub const LOSS_MSE: u32 = 2;
pub const PRODUCT_THREADS: u32 = 128;
pub const TILE_DEPTH_BYTES: u32 = 64;
pub const TILE_WIDE: u32 = 128;
pub const TILE_NARROW: u32 = 64;
pub const TILE_SLIM: u32 = 32;
pub const HOPPER_THREADS: u32 = 384;
pub const HOPPER_ROWS: u32 = 128;
pub const HOPPER_WIDE: u32 = 256;
pub const HOPPER_NARROW: u32 = 128;
pub const HOPPER_BOX: u32 = 64;
pub const HOPPER_STORE_ROWS: u32 = 16;
pub const HOPPER_RING_BYTES: u32 = 196608;
pub const HOPPER_SHARED_BYTES: u32 = 231424;
pub const BLOCK_THREADS: u32 = 256;
pub const BLOCK_ELEMENTS: u32 = 4096;
pub const THIN_MOST: u32 = 8;
pub const DOTS_COLUMNS: u32 = 4;
pub const OUTER_ROWS: u32 = 32;
pub const UPDATE_ROWS: u32 = 2;
pub const STRIP_COLUMNS: u32 = 64;
pub const STRIP_ROWS: u32 = 4;
pub const STRIP_BLOCKS: u32 = 2;
pub const TRANSPOSE_SIDE: u32 = 32;
pub const SLICES_UNITS: u32 = 4;
pub const MOST_PHASES: u32 = 9;
pub const MOST_TENSORS: u32 = 64;
pub const MOST_GPUS: u32 = 8;
pub const LINK_THREADS: u32 = 512;
pub const SLOT_BYTES: u32 = 131072;
pub const SLICES: u32 = 2;
pub const SLOTS: u32 = 4;
pub const COUNTER_BYTES: u32 = 128;
pub const PROBE_WORDS: u32 = 1024;
pub const LEDGER_WORDS: u32 = 17;
pub const FIRST_STALL: u32 = 16;
pub const STALL_ABANDONED: u64 = 9223372036854775807;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Divisor {
    pub value: u32,
    pub multiplier: u32,
    pub shift: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Tensor {
    pub data: u64,
    pub format: u32,
    pub rounding: u32,
    pub aligned: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Matrix {
    pub tensor: Tensor,
    pub row_stride: u64,
    pub batch_stride: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Activation {
    pub kind: u32,
    pub slope: f32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Output {
    pub c: Matrix,
    pub split_stride: u64,
    pub bias: u64,
    pub alpha: f32,
    pub beta: f32,
    pub activation: Activation,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Product {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub tiles_down: u32,
    pub tiles_across: u32,
    pub splits: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct GemmParams {
    pub product: Product,
    pub a: Matrix,
    pub b: Matrix,
    pub output: Output,
}
#[repr(C)]
#[repr(align(64))]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct TensorMap {
    pub opaque: [u64; 16usize],
}
impl Default for TensorMap {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[repr(align(64))]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct HopperParams {
    pub a: TensorMap,
    pub b: TensorMap,
    pub c: TensorMap,
    pub product: Product,
    pub output: Output,
    pub tiles: u32,
    pub a_step: u32,
    pub b_step: u32,
    pub c_is_mapped: u32,
}
impl Default for HopperParams {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct DotsParams {
    pub gemm: GemmParams,
    pub team: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct OuterParams {
    pub gemm: GemmParams,
    pub a_is_transposed: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct SplitSumParams {
    pub partials: Tensor,
    pub splits: u32,
    pub team: u32,
    pub m: Divisor,
    pub quads_across: Divisor,
    pub n: u32,
    pub quads: u32,
    pub split_stride: u64,
    pub output: Output,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Axis {
    pub size: u32,
    pub step: u32,
    pub tap_step: u32,
    pub origin: i32,
    pub positions: Divisor,
    pub taps: Divisor,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Window {
    pub down: Axis,
    pub across: Axis,
    pub channels: Divisor,
    pub pixel_stride: u32,
    pub rows: u32,
    pub columns: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct ConvParams {
    pub product: Product,
    pub images: Tensor,
    pub window: Window,
    pub matrix: Matrix,
    pub output: Output,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Phase {
    pub window: Window,
    pub first_tap: u32,
    pub tap_down: i32,
    pub tap_across: i32,
    pub first_pixel: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct PhasedParams {
    pub product: Product,
    pub images: Tensor,
    pub weight: Tensor,
    pub filter_taps: u32,
    pub image_step: u32,
    pub row_step: u32,
    pub column_step: u32,
    pub output: Output,
    pub phase_count: u32,
    pub phases: [Phase; 9usize],
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Columns {
    pub rows: u32,
    pub columns: u32,
    pub threads_across: u32,
    pub blocks_across: u32,
    pub splits: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct ColumnSumsParams {
    pub columns: Columns,
    pub dy: Tensor,
    pub activation: Activation,
    pub y: Tensor,
    pub dz: Tensor,
    pub output: Output,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct DepthwiseWgradParams {
    pub columns: Columns,
    pub images: Tensor,
    pub dy: Tensor,
    pub window: Window,
    pub output: Output,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct MapParams {
    pub len: u64,
    pub from: Tensor,
    pub dy: Tensor,
    pub to: Tensor,
    pub activation: Activation,
    pub from_is_result: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct TransposeParams {
    pub from: Tensor,
    pub to: Tensor,
    pub rows: u32,
    pub columns: u32,
    pub tiles_down: u32,
    pub tiles_across: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct SlicesParams {
    pub whole: u64,
    pub sliced: u64,
    pub unit_bytes: u32,
    pub rows: u32,
    pub width: Divisor,
    pub slice_width: Divisor,
    pub joins: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Access {
    pub format: u32,
    pub wide: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Strips {
    pub access: Access,
    pub rows: u32,
    pub columns: u32,
    pub threads_across: u32,
    pub blocks_across: u32,
    pub splits: u32,
    pub rows_each: u32,
    pub partials: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Statistics {
    pub statistics: u64,
    pub running: u64,
    pub eps: f64,
    pub momentum: f64,
    pub channels: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct MomentsParams {
    pub strips: Strips,
    pub x: u64,
    pub moments: u64,
    pub to: Statistics,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct StatisticsParams {
    pub moments: u64,
    pub ranks: u32,
    pub to: Statistics,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Normalized {
    pub strips: Strips,
    pub x: u64,
    pub y: u64,
    pub weight: u64,
    pub bias: u64,
    pub statistics: u64,
    pub activation: Activation,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct NormForwardParams {
    pub input: Normalized,
    pub addend: u64,
    pub y: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct NormSumsParams {
    pub input: Normalized,
    pub dy: u64,
    pub sums: u64,
    pub gradients: [u64; 2usize],
    pub accumulate: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct NormBackwardParams {
    pub input: Normalized,
    pub dy: u64,
    pub sums: u64,
    pub dx: u64,
    pub d_addend: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct PoolAxis {
    pub input: u32,
    pub output: u32,
    pub padding: u32,
    pub span: u32,
    pub step: Divisor,
    pub scale: Divisor,
    pub places: Divisor,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct PoolParams {
    pub access: Access,
    pub down: PoolAxis,
    pub across: PoolAxis,
    pub channels: u32,
    pub items: u32,
    pub items_across: Divisor,
    pub threads_across: u32,
    pub divisor: f32,
    pub x: u64,
    pub dy: u64,
    pub result: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Tally {
    pub address: u64,
    pub terms: [f64; 2usize],
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct LossParams {
    pub samples: u64,
    pub width: u32,
    pub kind: u32,
    pub outputs: Tensor,
    pub values: Tensor,
    pub gradient: Tensor,
    pub classes: u64,
    pub scale: f32,
    pub partials: u64,
    pub tally: Tally,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct LossTotalParams {
    pub partials: u64,
    pub count: u32,
    pub tally: Tally,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Weights {
    pub values: u64,
    pub first: u64,
    pub second: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Rule {
    pub pace: u64,
    pub betas: [f64; 2usize],
    pub eps: f64,
    pub coupled_decay: f64,
    pub decoupled_decay: f64,
    pub is_adam: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Trained {
    pub weights: Weights,
    pub gradients: u64,
    pub len: u64,
    pub first_block: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq)]
pub struct OptimizerParams {
    pub rule: Rule,
    pub count: u32,
    pub tensors: [Trained; 64usize],
}
impl Default for OptimizerParams {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct UpdateParams {
    pub gemm: GemmParams,
    pub rule: Rule,
    pub weights: Weights,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct ThinUpdateParams {
    pub columns: Columns,
    pub samples: u32,
    pub dx_first: u32,
    pub dx_rows: u32,
    pub x: Tensor,
    pub dz: Tensor,
    pub rule: Rule,
    pub weights: Weights,
    pub bias: Weights,
    pub dx: Output,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Links {
    pub inboxes: [u64; 8usize],
    pub counters: u64,
    pub slots: u64,
    pub ledger: u64,
    pub signals: u64,
    pub rank: u32,
    pub size: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct CollectiveParams {
    pub links: Links,
    pub input: u64,
    pub output: u64,
    pub input_shares: [u64; 9usize],
    pub output_shares: [u64; 9usize],
    pub len: u64,
    pub chunk: u32,
    pub format: u32,
    pub divisor: u32,
    pub root: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct ProbeParams {
    pub targets: [u64; 8usize],
    pub first: u32,
    pub step: u32,
}
