use std::collections::BTreeMap;
use std::fs;

use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};

use super::fixtures::*;
use super::*;
use crate::data::{TensorFile, TensorWriter};

fn open(bytes: &[u8]) -> Result<TensorFile> {
    TensorFile::open(&Folder::new().put("weights", bytes))
}

fn first(file: &TensorFile, name: &str) -> Result<f32> {
    let mut value = [0.0];
    file.read_f32(name, 0, &mut value).map(|()| value[0])
}

#[test]
fn every_ordinary_type_is_converted() {
    let cases: [(Dtype, &[u8], f32); 13] = [
        (Dtype::BOOL, &[1], 1.0),
        (Dtype::U8, &[0xff], 255.0),
        (Dtype::I8, &[0xff], -1.0),
        (Dtype::U16, &[0xff; 2], 65535.0),
        (Dtype::I16, &[0xff; 2], -1.0),
        (Dtype::U32, &[0xff; 4], 2_f32.powi(32)),
        (Dtype::I32, &[0xff; 4], -1.0),
        (Dtype::U64, &[0xff; 8], 2_f32.powi(64)),
        (Dtype::I64, &[0xff; 8], -1.0),
        (Dtype::F16, &f16::from_f32(2.5).to_le_bytes(), 2.5),
        (Dtype::BF16, &bf16::from_f32(2.5).to_le_bytes(), 2.5),
        (Dtype::F32, &2.5_f32.to_le_bytes(), 2.5),
        (Dtype::F64, &2.5_f64.to_le_bytes(), 2.5),
    ];
    for (dtype, bytes, expected) in cases {
        let file = open(&safetensors(&[("w", dtype, &[], bytes)])).unwrap();
        assert_eq!(first(&file, "w").unwrap(), expected, "{dtype:?}");
    }
    let file = open(&safetensors(&[("w", Dtype::F8_E4M3, &[1], &[0])])).unwrap();
    refused(first(&file, "w"), &["weights: tensor \"w\"", "F8_E4M3"]);
}

#[test]
fn slices_of_unaligned_data_are_read_behind_a_header_of_any_length() {
    let values = counting(50_000);
    let header = r#"{"w":{"dtype":"F32","shape":[50000],"data_offsets":[0,200000]}}"#;
    // These lengths are odd, or spell the signatures of a pickle, gzip and BMP.
    for length in [101, 0x0280, 0x8b1f, 0x4d42] {
        let file = open(&raw_safetensors(&format!("{header:length$}"), &floats(&values))).unwrap();
        let mut slice = vec![0.0; 40_000];
        file.read_f32("w", 10_000, &mut slice).unwrap();
        assert_eq!(slice, values[10_000..]);
        refused(file.read_f32("w", 10_001, &mut slice), &["cannot read"]);
        refused(file.read_f32("w", usize::MAX, &mut slice), &["cannot read"]);
        refused(first(&file, "b"), &["\"b\"", "missing"]);
    }
}

#[test]
fn names_from_wrappers_are_unwrapped() {
    let names = ["module.a", "_orig_mod.module.b", "module.module.c", "module.extra"];
    let tensors: Vec<_> = names
        .iter()
        .zip([&[1], &[2], &[3], &[4]])
        .map(|(&name, value)| (name, Dtype::U8, &[][..], &value[..]))
        .collect();
    let mut file = open(&safetensors(&tensors)).unwrap();
    file.unwrap_names(|name| ["a", "b", "module.c"].contains(&name));
    let found: Vec<_> = file.names().map(|name| (name, first(&file, name).unwrap())).collect();
    assert_eq!(found, [("a", 1.0), ("b", 2.0), ("module.c", 3.0), ("module.extra", 4.0)]);
}

#[test]
fn headers_that_disagree_with_their_data_are_refused() {
    let entry = |name: &str, shape: &str, offsets: &str| {
        format!(r#""{name}":{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}"#)
    };
    let cases = [
        (entry("a", "[3]", "[0,12]"), "claims 12 bytes"),
        (entry("a", "[1]", "[0,4]"), "claims 4 bytes"),
        (entry("a", "[3]", "[0,8]"), "needs 12 bytes"),
        (entry("a", "[1]", "[4,8]"), "gap"),
        (entry("a", "[-2]", "[0,8]"), "in its header"),
        (entry("a", "[4294967296,4294967296]", "[0,0]"), "impossible shape"),
        (entry("a", "[2]", "[0,8]") + "," + &entry("b", "[1]", "[4,8]"), "overlaps"),
        (entry("a", "[1]", "[0,4]") + "," + &entry("a", "[1]", "[4,8]"), "twice"),
    ];
    for (entries, part) in cases {
        refused(open(&raw_safetensors(&format!("{{{entries}}}"), &[0; 8])), &["weights: ", part]);
    }
    for length in [1000, 1 << 40, u64::MAX] {
        refused(open(&[&length.to_le_bytes()[..], b"{}"].concat()), &["claims"]);
    }
}

#[test]
fn other_formats_get_their_conversion() {
    refused(open(&zip(&[("net/data.pkl", b"")], stored())), &["PyTorch", "weights_only=True"]);
    refused(open(b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."), &["PyTorch", "trust it"]);
    refused(open(&npy("<f4", false, &[], &[0; 4])), &["NumPy", "save_file("]);
    refused(open(b""), &["empty"]);
    refused(TensorFile::open(Folder::new().path()), &["folder"]);
}

#[test]
fn written_files_are_the_same_in_any_pieces_and_load_in_the_reference() {
    let folder = Folder::new();
    let tensors = [("z \"é\"", vec![2, 3]), ("empty", vec![0, 4]), ("a", vec![])];
    let tensors = tensors.map(|(name, shape)| (name.to_owned(), shape));
    let metadata = BTreeMap::from([("classes".to_owned(), "[\"a\"]".to_owned())]);
    let path = folder.join("out");
    let write = |piece| {
        let mut writer = TensorWriter::create(&path, &tensors, &metadata).unwrap();
        counting(7).chunks(piece).for_each(|values| writer.write(values).unwrap());
        writer.finish().unwrap();
        fs::read(&path).unwrap()
    };
    let bytes = write(7);
    assert_eq!(bytes, write(4));

    let reference = SafeTensors::deserialize(&bytes).unwrap();
    let matrix = reference.tensor("z \"é\"").unwrap();
    assert_eq!((matrix.shape(), matrix.data()), (&[2, 3][..], &floats(&counting(6))[..]));
    assert_eq!(reference.tensor("a").unwrap().data(), floats(&[6.0]));
    assert_eq!(SafeTensors::read_metadata(&bytes).unwrap().0 % 8, 0);
    let file = TensorFile::open(&path).unwrap();
    assert_eq!(
        (file.metadata("classes"), file.shape("empty")),
        (Some("[\"a\"]"), Some(&[0, 4][..]))
    );
}

#[test]
fn a_wrong_count_or_a_repeated_name_writes_nothing() {
    let folder = Folder::new();
    let path = folder.put("out", "old");
    let create = |names: &[&str]| {
        let tensors: Vec<_> = names.iter().map(|&name| (name.to_owned(), vec![2])).collect();
        TensorWriter::create(&path, &tensors, &BTreeMap::new())
    };
    refused(create(&["a", "a"]), &["taken"]);
    let mut writer = create(&["a"]).unwrap();
    writer.write(&[1.0]).unwrap();
    assert!(writer.write(&[2.0, 3.0]).is_err() && writer.finish().is_err());
    assert_eq!(fs::read(&path).unwrap(), b"old");
}
