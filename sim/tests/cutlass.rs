//! The oracle. A kernel and the simulator could share a misreading of an instruction, so the
//! simulator must get exact products from PTX that NVIDIA's CUTLASS produces.
//!
//! These tests need nvcc under `CUDA_PATH`, and CUTLASS's headers at `GRADWIRE_CUTLASS`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use gradwire_sim::{Counters, Fault, FaultKind, Launch, Memory, Module};
use half::{bf16, f16};

/// Ragged against the 64×64 tiles, and deep enough to go round the pipeline several times.
const SHAPE: [usize; 3] = [136, 72, 232];

fn compile(architecture: u32) -> String {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("gemm.ptx");
    let status = Command::new(Path::new(&variable("CUDA_PATH")).join("bin/nvcc"))
        .args(["-ptx", "-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG"])
        .arg(format!("-arch=compute_{architecture}"))
        .arg(format!("-I{}", variable("GRADWIRE_CUTLASS")))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cutlass/gemm.cu"))
        .arg("-o")
        .arg(&output)
        .status()
        .expect("nvcc starts");
    assert!(status.success(), "nvcc failed");
    fs::read_to_string(output).unwrap()
}

/// Small whole numbers in no pattern, whose products and sums are exact in every type.
fn element(seed: u64, row: usize, column: usize) -> f32 {
    let hash =
        (seed << 40 | (row as u64) << 20 | column as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 58) as f32 - 32.0
}

fn upload(memory: &Memory, of: &str, major: &str, seed: u64, [rows, columns]: [usize; 2]) -> u64 {
    let bytes: Vec<u8> = (0..rows * columns)
        .map(|i| match major {
            "row" => element(seed, i / columns, i % columns),
            _ => element(seed, i % rows, i / rows),
        })
        .flat_map(|value| match of {
            "f16" => f16::from_f32(value).to_le_bytes().to_vec(),
            "bf16" => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        })
        .collect();
    let address = memory.allocate(bytes.len());
    memory.write(address, &bytes).unwrap();
    address
}

/// Runs one kernel of `gemm.cu`, and counts the elements of its product that are wrong.
fn multiply(ptx: &str, name: &str) -> Result<(usize, Counters), Fault> {
    let [m, n, k] = SHAPE;
    let [of, a_major, b_major] = name.split('_').collect::<Vec<_>>().try_into().unwrap();
    let memory = Memory::new(0);
    let a = upload(&memory, of, a_major, 1, [m, k]);
    let b = upload(&memory, of, b_major, 2, [k, n]);
    let d = memory.allocate(4 * m * n);
    let mut parameters = [a, b, d].map(u64::to_le_bytes).concat();
    parameters.extend(SHAPE.map(|side| (side as u32).to_le_bytes()).concat());
    let grid = [m.div_ceil(64) as u32, n.div_ceil(64) as u32, 1];
    let kernel = Module::parse(ptx)?.kernel(name).unwrap();
    let counters = kernel.run(&Launch { grid, ..Launch::new(1, 128) }, &parameters, &memory)?;

    let mut product = vec![0f32; m * n];
    memory.read(d, bytemuck::cast_slice_mut(&mut product))?;
    let exact = |i| (0..k).map(|j| element(1, i / n, j) * element(2, j, i % n)).sum::<f32>();
    Ok(((0..m * n).filter(|&i| product[i] != exact(i)).count(), counters))
}

fn assert_exact(ptx: &str, types: &[&str]) {
    for name in types.iter().flat_map(|of| [format!("{of}_row_column"), format!("{of}_column_row")])
    {
        let (wrong, counters) = multiply(ptx, &name).unwrap_or_else(|fault| panic!("{fault}"));
        assert_eq!(wrong, 0, "{name}");
        // CUTLASS lays out shared memory to be free of conflicts, which tests how they are counted.
        // Its PTX for sm_75 has stores of single words, which only the assembler joins.
        let main = &counters.loops[counters.main_loop().unwrap()];
        assert_eq!(main.totals.shared_loads.excess(), 0, "{name}");
        if main.totals.async_copies > 0 {
            assert_eq!(main.totals.shared_stores.excess(), 0, "{name}");
        }
        assert_eq!(main.totals.mma, counters.totals.mma, "{name}");
        let tile_depth = if name.starts_with("tf32") { 16 } else { 32 };
        assert_eq!(main.most_trips, SHAPE[2].div_ceil(tile_depth) as u64, "{name}");
    }
}

#[test]
#[ignore = "needs nvcc and CUTLASS"]
fn sm_80_products_are_exact_until_the_kernel_is_damaged() {
    let ptx = compile(80);
    assert_exact(&ptx, &["f16", "bf16", "tf32"]);

    let damaged = |from, to| multiply(&ptx.replace(from, to), "f16_column_row");
    assert_ne!(damaged(".trans.", ".").unwrap().0, 0);
    assert_eq!(damaged("bar.sync", "// ").unwrap_err().kind, FaultKind::Race);
    let late = damaged("cp.async.wait_group 1", "cp.async.wait_group 2");
    assert_eq!(late.unwrap_err().kind, FaultKind::UnfinishedCopy);
}

#[test]
#[ignore = "needs nvcc and CUTLASS"]
fn sm_75_products_are_exact() {
    assert_exact(&compile(75), &["f16"]);
}
