//! The list of cases.
//!
//! Together the small ones reach every GPU kernel, whatever the number of multiprocessors. Sizes
//! leave ragged edges, and a depth of 200 is more tiles than any pipeline has stages.

mod conv;
mod layers;
mod linear_update;
mod matrices;
mod pointwise;
mod shards;
mod tiles;

use super::job::Job;
use super::judge::Trial;
use super::maker::Maker;
use super::{Case, TileSize, worked};
use crate::Result;

pub fn cases() -> Vec<Case> {
    let worked = vec![
        case("worked/stride leaves a remainder", worked::stride_remainder),
        case("worked/kernel is not square", worked::oblong_kernel),
        case("worked/NaN through ReLU", worked::nan_through_relu).of_matrices(),
        case("worked/slope at zero", worked::slope_at_zero),
        case("worked/saturated losses", worked::saturated_losses),
        case("worked/NaN through losses", worked::nan_through_losses),
        case("worked/optimizer conventions", worked::optimizer_conventions).untyped(),
    ];
    let lists = [
        worked,
        matrices::gemm().into_iter().chain(matrices::linear()).map(Case::of_matrices).collect(),
        tiles::cases(),
        linear_update::cases(),
        shards::cases(),
        conv::cases(),
        pointwise::cases(),
        layers::cases(),
    ];
    lists.into_iter().flatten().collect()
}

pub fn case(
    name: impl Into<String>,
    make: impl Fn(&mut Maker<'_>) -> Result<Vec<Job>> + Send + Sync + 'static,
) -> Case {
    Case {
        name: name.into(),
        make: Box::new(make),
        trial: Trial::Aligned,
        exact: false,
        large: false,
        needs_gpu: false,
        winograd: false,
        typed: true,
        of_matrices: false,
        needs_hopper: false,
        tiles: None,
    }
}

impl Case {
    fn exact(self) -> Self {
        Self { exact: true, ..self }
    }

    fn large(self) -> Self {
        Self { large: true, ..self }
    }

    fn gpu_only(self) -> Self {
        Self { needs_gpu: true, ..self }
    }

    fn winograd(self) -> Self {
        Self { winograd: true, ..self.untyped() }
    }

    fn of_matrices(self) -> Self {
        Self { of_matrices: true, ..self }
    }

    fn hopper_only(self) -> Self {
        Self { needs_hopper: true, ..self.of_matrices() }
    }

    /// Tiles mean nothing to the CPU, which runs only one of a pair.
    fn with_tiles(self, size: TileSize) -> Self {
        let case = Self { tiles: Some(size), ..self };
        match size {
            TileSize::Large => {
                Self { name: format!("{}, in large tiles", case.name), ..case.gpu_only() }
            }
            TileSize::Small => case,
        }
    }

    fn untyped(self) -> Self {
        Self { typed: false, ..self }
    }

    fn unaligned(self) -> Self {
        Self { name: format!("unaligned/{}", self.name), trial: Trial::Unaligned, ..self }
    }

    fn replicas(self) -> Self {
        Self { name: format!("replicas/{}", self.name), trial: Trial::Replicas, ..self }
    }

    fn refusal(self) -> Self {
        Self { name: format!("refusal/{}", self.name), trial: Trial::Short, ..self }
    }
}
