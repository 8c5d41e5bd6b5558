//! Choosing among a fatbin's code, and the limits on a launch.

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::json;

use super::*;
use crate::driver::fatbin::{HEADER, MAGIC};

const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
const SPECIFIC: u64 = 0x10_0000;

fn entry(kind: u16, architecture: u32, flags: u64, plain: &[u8]) -> Vec<u8> {
    let mut payload = match flags & (LZ4 | ZSTD) {
        LZ4 => lz4_flex::block::compress(plain),
        ZSTD => compress_to_vec(plain, CompressionLevel::Fastest),
        _ => plain.to_vec(),
    };
    let mut header = [0; 80];
    header[..2].copy_from_slice(&kind.to_le_bytes());
    header[4] = 80;
    header[16..20].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    payload.resize(payload.len().next_multiple_of(8), 0);
    header[8..16].copy_from_slice(&payload.len().to_le_bytes());
    header[28..32].copy_from_slice(&architecture.to_le_bytes());
    header[40..48].copy_from_slice(&flags.to_le_bytes());
    header[56..64].copy_from_slice(&plain.len().to_le_bytes());
    [&header[..], &payload].concat()
}

/// PTX whose kernel is named for its architecture.
fn ptx(architecture: u32, version: &str, flags: u64) -> Vec<u8> {
    let text = PTX.replace("8.0", version).replace("sm_75", &format!("sm_{architecture}"));
    let text = text.replace("increment", &format!("for_{architecture}"));
    entry(1, architecture, flags, text.as_bytes())
}

fn machine_code(architecture: u32) -> Vec<u8> {
    entry(2, architecture, 0, b"\x7fELF")
}

fn fatbin(entries: &[Vec<u8>]) -> Vec<u8> {
    let body = entries.concat();
    [&MAGIC[..], &[1, 0, 16, 0], &body.len().to_le_bytes(), &body].concat()
}

/// The architecture of the PTX that a machine takes.
fn chosen(settings: &[(&str, &str)], image: &[u8]) -> Result<usize> {
    let mut m = Machine::new(settings);
    let module = m.load_module(0, image)?;
    let function = [75, 80, 90].map(|ptx| m.find_function(module, &format!("for_{ptx}")));
    let function = function.into_iter().flatten().next().unwrap();
    m.function_attribute(function, 5)
}

#[test]
fn the_newest_ptx_that_suits_the_gpu_is_taken() {
    let image = fatbin(&[ptx(80, "9.0", ZSTD), ptx(90, "9.0", SPECIFIC), ptx(75, "9.0", LZ4)]);
    let on = |capability| chosen(&[("CAPABILITY", capability)], &image);
    assert_eq!(["7.5", "8.0", "8.9", "9.0", "12.0"].map(on), [75, 80, 80, 90, 80].map(Ok));
    assert_eq!(on("7.0"), Err(Error::Refused(Code::NoBinaryForGpu)));
    let text = PTX.as_bytes();
    assert_eq!(chosen(&[("CAPABILITY", "7.0")], text), Err(Error::Refused(Code::NoBinaryForGpu)));
}

#[test]
fn machine_code_alone_cannot_be_simulated() {
    let image = fatbin(&[machine_code(80)]);
    assert_fault(chosen(&[("CAPABILITY", "8.6")], &image), Code::NotSupported, "add PTX");
    assert_eq!(chosen(&[("CAPABILITY", "9.0")], &image), Err(Error::Refused(Code::NoBinaryForGpu)));
}

#[test]
fn an_old_driver_takes_machine_code_of_its_own_major_version_but_no_newer_ptx() {
    // The driver, the PTX (8.4 is CUDA 12.4's, 8.7 is 12.8's), and whether each form loads.
    let cases = [
        ("12.9", "9.0", [false, false]),
        ("13.0", "9.0", [true, true]),
        ("12.0", "8.4", [true, false]),
        ("12.4", "8.4", [true, true]),
        ("12.7", "8.7", [true, false]),
        ("11.8", "8.4", [false, false]),
    ];
    for (driver, version, loads) in cases {
        let text = ptx(80, version, 0);
        let images = [fatbin(&[machine_code(80), text.clone()]), fatbin(&[text])];
        let results = images.map(|image| chosen(&[("DRIVER", driver)], &image));
        let refused = Error::Refused(Code::UnsupportedPtx);
        let expected = loads.map(|loads| if loads { Ok(80) } else { Err(refused.clone()) });
        assert_eq!(results, expected, "driver {driver}, PTX {version}");
    }
}

#[test]
fn the_report_lists_the_kernels_of_every_ptx() {
    let mut m = Machine::new(&[]);
    m.load_module(0, &fatbin(&[ptx(75, "9.0", 0), machine_code(80), ptx(80, "9.0", 0)])).unwrap();
    assert_eq!(m.reported("module")[0]["kernels"], json!({"75": ["for_75"], "80": ["for_80"]}));
}

#[test]
fn a_damaged_fatbin_is_a_fault() {
    let mut m = Machine::new(&[]);
    for flags in [LZ4, ZSTD] {
        let image = fatbin(&[ptx(80, "9.0", flags)]);
        for len in MAGIC.len()..image.len() {
            assert_fault(m.load_module(0, &image[..len]), Code::InvalidImage, "ends too soon");
        }
        // The sizes of the entry's header, its payload, its compressed bytes and its text.
        for (offset, byte) in [(4, 0), (15, 255), (19, 255), (16, 0), (63, 255)] {
            let mut image = image.clone();
            image[HEADER + offset] = byte;
            assert!(matches!(m.load_module(0, &image), Err(Error::Fault(..))), "byte {offset}");
        }
    }
}

#[test]
fn shared_memory_beyond_48_kib_needs_an_opt_in_within_the_gpus_limit() {
    let limits = [("7.5", 64), ("8.0", 163), ("8.6", 99), ("8.9", 99), ("9.0", 227)];
    for (capability, kib) in limits.into_iter().chain([("10.0", 227), ("12.0", 99)]) {
        let mut m = Machine::new(&[("CAPABILITY", capability)]);
        let (function, most) = (m.kernel(), kib * 1024);
        let launch = |m: &mut Machine, dynamic_shared| {
            m.launch(0, function, Launch { dynamic_shared, ..Launch::new(1, 1) }, vec![0; 16], 0)
        };
        assert_eq!(launch(&mut m, 48 * 1024), Ok(()));
        assert_fault(launch(&mut m, 48 * 1024 + 1), Code::InvalidValue, "shared memory");
        assert_fault(m.opt_in(function, most + 1), Code::InvalidValue, "shared memory");
        m.opt_in(function, most).unwrap();
        assert_eq!(launch(&mut m, most), Ok(()));
        assert_fault(launch(&mut m, most + 1), Code::InvalidValue, "shared memory");
    }
}

#[test]
fn a_refused_launch_leaves_the_context_usable() {
    let mut m = Machine::new(&[("GPUS", "2")]);
    let (function, x) = (m.kernel(), m.word(0));
    let tall = Launch { grid: [1, 65_536, 1], ..Launch::new(1, 1) };
    for launch in [Launch::new(0, 1), Launch::new(1, 1025), tall] {
        assert_fault(m.launch(0, function, launch, vec![0; 16], 0), Code::InvalidValue, "limits");
    }
    let elsewhere = m.launch(1, function, Launch::new(1, 1), vec![0; 16], 0);
    assert_fault(elsewhere, Code::InvalidHandle, "loaded on GPU 0");
    m.increment(0, x, x);
    assert_eq!(m.get(0, x), 1);
}

#[test]
fn a_function_ends_with_its_module() {
    let mut m = Machine::new(&[]);
    let module = m.load_module(0, PTX.as_bytes()).unwrap();
    let function = m.find_function(module, "increment").unwrap();
    assert_eq!(m.find_function(module, "increment"), Ok(function));
    assert_eq!(m.find_function(module, "absent"), Err(Error::Refused(Code::NotFound)));
    m.unload_module(module).unwrap();
    let launched = m.launch(0, function, Launch::new(1, 1), vec![0; 16], 0);
    assert_fault(launched, Code::InvalidHandle, "not a live function");
}
