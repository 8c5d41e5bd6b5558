//! The parts of cures that depend on what the reader trains with.

use crate::plan::SyncMode;

/// Whom findings are worded for. It changes their messages, and nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Audience {
    /// Cures name the flags of `gradwire train`.
    #[default]
    Trainer,
    /// Cures name calls of PyTorch and of `gradwire.torch`.
    PyTorch,
}

impl Audience {
    pub(super) fn batch(self) -> &'static str {
        match self {
            Self::Trainer => "--batch",
            Self::PyTorch => "batch size",
        }
    }

    pub(super) fn larger_batch(self) -> &'static str {
        match self {
            Self::Trainer => {
                "A larger --batch would spread that over more samples, and --accumulate would keep \
                 its memory the same."
            }
            Self::PyTorch => {
                "A larger batch size would spread that over more samples, and accumulating under \
                 model.no_sync() would keep its memory the same."
            }
        }
    }

    /// What chooses this mode.
    pub(super) fn sync(self, mode: SyncMode) -> String {
        match self {
            Self::Trainer => format!("--sync {mode}"),
            Self::PyTorch => format!("With {mode}, gw.DistributedDataParallel(model)"),
        }
    }

    pub(super) fn more_loaders(self) -> &'static str {
        match self {
            Self::Trainer => {
                "more threads that load: --threads beside a GPU, and one for each rank on a CPU"
            }
            Self::PyTorch => "DataLoader(num_workers=4, persistent_workers=True, pin_memory=True)",
        }
    }

    /// A sentence to add, or none. The trainer's samples all have one size.
    pub(super) fn equal_lengths(self) -> &'static str {
        match self {
            Self::Trainer => "",
            Self::PyTorch => {
                " If samples vary in length, sort them by it, and give the DataLoader a \
                 batch_sampler that deals all ranks' batches from the same stretch."
            }
        }
    }

    pub(super) fn checkpoint_every(self, steps: f64) -> String {
        match self {
            Self::Trainer => format!("--checkpoint-every {steps:.0}"),
            Self::PyTorch => format!("torch.save every {steps:.0} steps"),
        }
    }

    pub(super) fn resident_replicas(self) -> &'static str {
        match self {
            Self::Trainer => {
                "Give each device a rank of its own, whose weights stay there, as --ranks does."
            }
            Self::PyTorch => {
                "Replace nn.DataParallel with gw.DistributedDataParallel(model), and start a \
                 process for each GPU with torchrun."
            }
        }
    }
}
