//! The oracle for sm_90a: CUTLASS's warp-specialised GEMMs must give exact products. Its own host code
//! makes their parameters and tensor maps, through the simulator's driver.
//!
//! This needs nvcc under `CUDA_PATH`, and CUTLASS's headers at `GRADWIRE_CUTLASS`. The build takes
//! minutes, and is kept for as long as those and the source stay the same.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use gradwire_sim::{Counters, Fault, FaultKind, Launch, Memory, Module};
use half::{bf16, f16};

/// Ragged against every tile, with several tiles for each block, and several laps of the ring.
const SHAPE: [usize; 3] = [264, 296, 456];
const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cutlass/hopper.cu");

/// The folder that has the program `hopper`, and `hopper.ptx`.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
    let (toolkit, cutlass) = (variable("CUDA_PATH"), variable("GRADWIRE_CUTLASS"));
    let nvcc = || Command::new(Path::new(&toolkit).join("bin/nvcc"));
    let mut hasher = DefaultHasher::new();
    let version = fs::read(Path::new(&cutlass).join("cutlass/version.h")).unwrap();
    (output(nvcc().arg("--version")), version, fs::read(SOURCE).unwrap()).hash(&mut hasher);
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("hopper-{:x}", hasher.finish()));
    if !folder.join("hopper.o").exists() {
        fs::create_dir_all(&folder).unwrap();
        let mut compile = nvcc();
        compile.args(["-c", "-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", "--keep"]);
        compile.args(["-gencode=arch=compute_90a,code=compute_90a", "-I", &cutlass, SOURCE]);
        output(compile.current_dir(&folder));
    }
    let mut link = nvcc();
    link.args(["hopper.o", "-o", "hopper", "-lgradwire_sim", "-L"]).arg(libraries());
    output(link.arg(format!("-L{toolkit}/lib")).current_dir(&folder));
    folder
});

/// Where cargo has put the simulator's driver.
fn libraries() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().to_owned()
}

fn output(command: &mut Command) -> String {
    let output = command.output().expect("it starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Small whole numbers in no pattern. Their sums are exact, and nearly all fit in a `bf16`.
fn element(seed: u64, row: usize, column: usize) -> f32 {
    let hash =
        (seed << 40 | (row as u64) << 20 | column as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 % 7.0 - 3.0
}

/// Runs one kernel with an edit to its PTX, and counts the elements of its product that are wrong.
fn multiply(name: &str, edit: [&str; 2]) -> Result<(usize, Counters), Fault> {
    let ([m, n, k], memory) = (SHAPE, Memory::new(0));
    let [of, a_major, b_major] = name.split('_').collect::<Vec<_>>().try_into().unwrap();
    let round = |value| match of {
        "f16" => f16::from_f32(value).to_bits(),
        _ => bf16::from_f32(value).to_bits(),
    };
    let upload = |major, seed, [rows, columns]: [usize; 2]| {
        let values = (0..rows * columns).map(|i| match major {
            "row" => round(element(seed, i / columns, i % columns)),
            _ => round(element(seed, i % rows, i / rows)),
        });
        let address = memory.allocate(2 * rows * columns);
        memory.write(address, bytemuck::cast_slice(&values.collect::<Vec<_>>())).unwrap();
        address
    };
    let (a, b) = (upload(a_major, 1, [m, k]), upload(b_major, 2, [k, n]));
    let d = memory.allocate(2 * m * n);

    let mut host = Command::new(BUILT.join("hopper"));
    host.env("LD_LIBRARY_PATH", libraries()).env("GRADWIRE_SIM_CAPABILITY", "9.0").arg(name);
    let told =
        output(host.args(SHAPE.map(|it| it.to_string())).args([a, b, d].map(|it| it.to_string())));
    let told: Vec<u32> = told.split(' ').map(|word| word.parse().unwrap()).collect();
    let (&[x, y, z, threads, shared], parameters) = told.split_first_chunk().unwrap();
    let (dynamic_shared, shared_limit) = (shared as usize, 227 << 10);
    let launch =
        Launch { grid: [x, y, z], dynamic_shared, shared_limit, ..Launch::new(1, threads) };
    let parameters: Vec<_> = parameters.iter().map(|&byte| byte as u8).collect();

    let ptx = fs::read_to_string(BUILT.join("hopper.ptx")).unwrap();
    assert!(ptx.contains(edit[0]), "{edit:?}");
    let kernel = Module::parse(&ptx.replace(edit[0], edit[1]))?.kernel(name).unwrap();
    let counters = kernel.run(&launch, &parameters, &memory)?;

    let mut product = vec![0u16; m * n];
    memory.read(d, bytemuck::cast_slice_mut(&mut product))?;
    let [left, right] = [(1, m, k), (2, k, n)].map(|(seed, rows, columns)| {
        (0..rows * columns).map(|i| element(seed, i / columns, i % columns)).collect::<Vec<_>>()
    });
    let exact = |i| (0..k).fold(0.0, |sum, j| sum + left[i / n * k + j] * right[j * n + i % n]);
    Ok(((0..m * n).filter(|&i| product[i] != round(exact(i))).count(), counters))
}

#[test]
#[ignore = "needs nvcc and CUTLASS"]
fn products_are_exact_in_each_order_and_swizzle() {
    for name in ["bf16_row_column", "f16_column_row", "bf16_row_row"] {
        let (wrong, counters) = multiply(name, [""; 2]).unwrap_or_else(|fault| panic!("{fault}"));
        assert_eq!(wrong, 0, "{name}");
        let totals = counters.totals;
        assert!(totals.wgmma > 0 && totals.box_copies > 0 && totals.mma == 0, "{name}");
        assert_eq!(totals.bank_conflicts(), 0, "{name}");
    }
}

#[test]
#[ignore = "needs nvcc and CUTLASS"]
fn a_damaged_kernel_is_wrong_or_faults() {
    let damaged = |from, to| multiply("bf16_row_column", [from, to]);
    assert_ne!(damaged(".f32.bf16.bf16", ".f32.f16.f16").unwrap().0, 0);
    let wait = |newest| format!("wgmma.wait_group.sync.aligned {newest}");
    let (waits, stores) = ([0, 1, 2].map(wait), "cp.async.bulk.wait_group.read");
    for (from, to, kind) in [
        (&*waits[1], &*waits[2], FaultKind::UnfinishedProduct),
        (&waits[0], &waits[1], FaultKind::UnfinishedProduct),
        ("wgmma.fence", "// ", FaultKind::MissingFence),
        ("fence.proxy.async", "// ", FaultKind::MissingFence),
        ("fence.mbarrier_init", "// ", FaultKind::MissingFence),
        ("@P1 bra DONE", "bra DONE", FaultKind::UnfinishedCopy),
        (stores, "// ", FaultKind::UnfinishedCopy),
        ("setmaxnreg.dec", "// ", FaultKind::Deadlock),
    ] {
        assert_eq!(damaged(from, to).map(|it| it.0).map_err(|it| it.kind), Err(kind), "{from}");
    }
}
