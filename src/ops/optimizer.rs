//! Optimizers, with PyTorch's formulas and defaults.

use crate::Result;
use crate::error::ensure;

/// The settings of Adam and AdamW.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Adam {
    /// The decay of the first and second moments.
    pub betas: [f64; 2],
    /// Added outside the square root, after bias correction.
    pub eps: f64,
    /// Adam adds this times the weight to the gradient. AdamW shrinks the weight directly.
    pub weight_decay: f64,
}

impl Default for Adam {
    fn default() -> Self {
        Self { betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.0 }
    }
}

/// The settings of stochastic gradient descent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sgd {
    /// The decay of the running sum of gradients. At 0, none is kept.
    pub momentum: f64,
    /// This times the weight is added to the gradient.
    pub weight_decay: f64,
}

/// A checked rule for updating weights. The learning rate comes with each step.
///
/// ```
/// use gradwire::ops::{Adam, Optimizer};
///
/// let mut settings = Adam::default();
/// settings.weight_decay = 0.01;
/// let optimizer = Optimizer::adamw(settings)?;
/// assert_eq!(optimizer.state_len(1000), 2000);
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer(pub(crate) Rule);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    Adam(Adam),
    AdamW(Adam),
    Sgd(Sgd),
}

impl Optimizer {
    /// Adam, whose weight decay joins the gradient.
    pub fn adam(settings: Adam) -> Result<Self> {
        check_adam(settings).map(|()| Self(Rule::Adam(settings)))
    }

    /// AdamW, whose weight decay is apart from the gradient.
    pub fn adamw(settings: Adam) -> Result<Self> {
        check_adam(settings).map(|()| Self(Rule::AdamW(settings)))
    }

    /// Stochastic gradient descent.
    pub fn sgd(settings: Sgd) -> Result<Self> {
        check_rate("momentum", settings.momentum)?;
        check_rate("weight_decay", settings.weight_decay)?;
        Ok(Self(Rule::Sgd(settings)))
    }

    /// The length of the state kept for this many weights, which starts as zeros. It is all of
    /// Adam's first moments and then all of its second, or SGD's momentum.
    pub fn state_len(&self, weights: usize) -> usize {
        match self.0 {
            Rule::Adam(_) | Rule::AdamW(_) => weights.saturating_mul(2),
            Rule::Sgd(Sgd { momentum: 0.0, .. }) => 0,
            Rule::Sgd(_) => weights,
        }
    }
}

fn check_adam(Adam { betas, eps, weight_decay }: Adam) -> Result<()> {
    ensure!(
        betas.iter().all(|beta| (0.0..1.0).contains(beta)),
        "betas {betas:?} must each be at least 0 and less than 1"
    );
    check_rate("eps", eps)?;
    check_rate("weight_decay", weight_decay)
}

/// Refuses a setting that is negative, or not a finite `f32`.
pub(crate) fn check_rate(name: &str, value: f64) -> Result<()> {
    ensure!(
        value >= 0.0 && (value as f32).is_finite(),
        "{name} {value:?} must be a finite f32, 0 or more"
    );
    Ok(())
}
