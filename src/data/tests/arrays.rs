use half::f16;
use safetensors::Dtype;

use super::fixtures::*;
use super::*;

fn predict(path: &Path, features: usize) -> Result<Vec<f32>> {
    Ok(load(&open_prediction(path, Shape::Features(features), 1 << 20)?)?.x)
}

#[test]
fn npz_converts_every_type_in_both_byte_orders_and_every_packing() {
    let folder = Folder::new();
    let cases: [(&str, &[u8], f32); 12] = [
        ("b1", &[1], 1.0),
        ("u1", &[200], 200.0),
        ("i1", &(-3_i8).to_le_bytes(), -3.0),
        ("u2", &60_000_u16.to_le_bytes(), 60_000.0),
        ("i2", &(-300_i16).to_le_bytes(), -300.0),
        ("u4", &4_000_000_000_u32.to_le_bytes(), 4e9),
        ("i4", &(-70_000_i32).to_le_bytes(), -70_000.0),
        ("u8", &(1_u64 << 63).to_le_bytes(), 2_f32.powi(63)),
        ("i8", &(-5_i64).to_le_bytes(), -5.0),
        ("f2", &f16::from_f32(-1.5).to_le_bytes(), -1.5),
        ("f4", &0.1_f32.to_le_bytes(), 0.1),
        ("f8", &0.1_f64.to_le_bytes(), 0.1),
    ];
    for (code, little, expected) in cases {
        let big: Vec<_> = little.iter().rev().copied().collect();
        for (order, bytes) in [("<", little), (">", &big)] {
            for options in [stored(), deflated(), stored().large_file(true)] {
                let data = [&vec![0; bytes.len()], bytes].concat();
                let x = npy(&format!("{order}{code}"), false, &[2, 1], &data);
                let path = folder.put("a.npz", zip(&[("x.npy", &x)], options));
                assert_eq!(predict(&path, 1).unwrap(), [0.0, expected], "{order}{code}");
            }
        }
    }
}

#[test]
fn fortran_order_is_undone_across_chunks() {
    let (rows, height, width) = (700, 5, 7);
    let mut values = Vec::new();
    for x in 0..width {
        for y in 0..height {
            values.extend((0..rows).map(|row| ((row * height + y) * width + x) as f32));
        }
    }
    let x = npy("<f4", true, &[rows, height, width], &floats(&values));
    let folder = Folder::new();
    for options in [stored(), deflated()] {
        let path = folder.put("a.npz", zip(&[("x.npy", &x)], options));
        assert_eq!(predict(&path, 35).unwrap(), counting(rows * 35));
    }
}

#[test]
fn safetensors_data_is_used_as_it_is() {
    let y: Vec<_> = [2_i64, 0].iter().flat_map(|class| class.to_le_bytes()).collect();
    let bytes =
        safetensors(&[("x", Dtype::U8, &[2, 2], &[0, 1, 2, 255]), ("y", Dtype::I64, &[2], &y)]);
    let folder = Folder::new();
    let task = task(Shape::Features(2), 3, Loss::CrossEntropy);
    let dataset = open(&folder.put("any name", bytes), &task).unwrap();
    let batch = load(&dataset).unwrap();
    assert_eq!((batch.x, batch.classes), (vec![0.0, 1.0, 2.0, 255.0], vec![2, 0]));
    assert_eq!((dataset.sample_name(1).as_str(), dataset.class_names()), ("1", None));
}

#[test]
fn shapes_fit_up_to_dimensions_of_one_or_name_the_edit() {
    let folder = Folder::new();
    let open = |shape: &[usize], input| {
        open(&folder.dataset(shape, &[2], &[0.0, 1.0]), &task(input, 1, Loss::Mse))
    };
    for (shape, input) in [
        (&[2, 5, 6][..], image(1, 5, 6)),
        (&[2, 5, 6, 1], image(1, 5, 6)),
        (&[2, 3, 5, 6], Shape::Features(90)),
        (&[2], Shape::Features(1)),
    ] {
        assert_eq!(load(&open(shape, input).unwrap()).unwrap().x, counting(2 * input.len()));
    }
    refused(open(&[2, 5, 6, 3], image(3, 5, 6)), &["data.npz", "transpose(0, 3, 1, 2)"]);
    refused(open(&[2, 6, 5], image(1, 5, 6)), &["input = [1, 6, 5]"]);
    refused(open(&[2, 3, 8, 8], image(3, 5, 6)), &["input = [3, 8, 8]"]);
    refused(open(&[2, 90], image(3, 5, 6)), &["reshape(-1, 3, 5, 6)"]);
    refused(open(&[2, 4], Shape::Features(5)), &["input = [4]"]);
    refused(open(&[0, 4], Shape::Features(4)), &["empty"]);
    refused(open(&[], Shape::Features(1)), &["one number"]);
}

#[test]
fn wrong_files_say_what_they_are() {
    let folder = Folder::new();
    let task = task(Shape::Features(1), 1, Loss::Mse);
    let one = npy("<f4", false, &[1], &[0; 4]);
    let of_type =
        |descr| zip(&[("x.npy", &npy(descr, false, &[1], &[0; 8])), ("y.npy", &one)], stored());
    let cases = [
        (vec![], "empty"),
        (one.clone(), "numpy.savez"),
        (b"a,b\n1,2\n".to_vec(), "text file"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (idx(&[1], &[0]), "give the folder"),
        (png(0), "subfolder"),
        (zip(&[("model/data.pkl", b"")], stored()), "PyTorch"),
        (zip(&[("cat/1.png", b"")], stored()), "unpack it"),
        (zip(&[("arr_0.npy", &one)], stored()), "\"arr_0\""),
        (zip(&[("x.npy", &one)], stored()), "no array \"y\""),
        (of_type("|O"), "Python objects"),
        (of_type("<U2"), "text, not numbers"),
        (of_type("<c8"), "\"<c8\""),
    ];
    for (bytes, part) in cases {
        refused(open(&folder.put("wrong", bytes), &task), &["wrong: ", part]);
    }
    refused(open(&folder.join("absent"), &task), &["absent", "no such file"]);
    folder.put("data.npz", b"");
    refused(open(folder.path(), &task), &["data.npz", "give its own path"]);
}

#[test]
fn idx_folders_train_on_train_and_evaluate_on_t10k() {
    let folder = Folder::new();
    folder.put("raw/train-images-idx3-ubyte.gz", gzip(&idx(&[2, 1, 2], &[0, 51, 102, 255])));
    folder.put("raw/train-labels.idx1-ubyte", idx(&[2], &[1, 0]));
    folder.put("raw/t10k-images-idx3-ubyte", idx(&[1, 1, 2], &[255, 0]));
    let task = task(image(1, 1, 2), 2, Loss::CrossEntropy);
    refused(open(folder.path(), &task), &["t10k-labels-idx1-ubyte is missing"]);
    let unlabelled = open_prediction(folder.path(), task.input, 0).unwrap();
    let batch = load(&unlabelled).unwrap();
    assert_eq!((batch.x, batch.classes, batch.values), (vec![1.0, 0.0], vec![], vec![]));

    // Two gzip members, as parallel compressors write.
    let labels = idx(&[1], &[1]);
    folder.put("raw/t10k-labels-idx1-ubyte.gz", [gzip(&labels[..6]), gzip(&labels[6..])].concat());
    for eval in [None, Some(folder.path())] {
        let (training, evaluation) = open_training(Some(&folder.join("raw")), eval, &task).unwrap();
        let (training, evaluation) =
            (load(&training).unwrap(), load(&evaluation.unwrap()).unwrap());
        assert_eq!((training.x, training.classes), (vec![0.0, 0.2, 0.4, 1.0], vec![1, 0]));
        assert_eq!((evaluation.x, evaluation.classes), (vec![1.0, 0.0], vec![1]));
    }
}

#[test]
fn only_data_that_must_be_unpacked_counts_against_memory() {
    let folder = Folder::new();
    let x = npy("|u1", false, &[10, 1000], &[0; 10_000]);
    let y = npy("|u1", false, &[10], &[0; 10]);
    let members = [("x.npy", &x[..]), ("y.npy", &y)];
    let packed = folder.put("packed.npz", zip(&members, deflated()));
    let plain = folder.put("plain.npz", zip(&members, stored()));
    let task = |memory| Task { memory, ..task(Shape::Features(1000), 1, Loss::Mse) };
    assert!(open(&plain, &task(100)).is_ok());
    refused(open(&packed, &task(9_999)), &["packed.npz", "10000 bytes", "numpy.savez"]);
    assert!(open(&packed, &task(15_000)).is_ok());
    refused(open_training(Some(&packed), Some(&packed), &task(15_000)), &["memory"]);

    folder.put("train-images-idx3-ubyte.gz", gzip(&idx(&[10, 1000], &[0; 10_000])));
    folder.put("train-labels-idx1-ubyte", idx(&[10], &[0; 10]));
    refused(open(folder.path(), &task(9_999)), &["train-images", "gunzip"]);
}

#[test]
fn headers_that_claim_too_much_are_refused_whatever_the_memory() {
    let folder = Folder::new();
    let open = |path: &Path| open_prediction(path, Shape::Features(1 << 20), u64::MAX);
    let x = npy("<f4", false, &[1 << 20, 1 << 20], &[0; 8]);
    for options in [stored(), deflated()] {
        refused(open(&folder.put("a.npz", zip(&[("x.npy", &x)], options))), &["claims"]);
    }
    for shape in [&[1 << 20, 1 << 20][..], &[u32::MAX; 4]] {
        for bytes in [idx(shape, &[0; 8]), gzip(&idx(shape, &[0; 8]))] {
            folder.put("t10k-images-idx3-ubyte", bytes);
            refused(open(folder.path()), &["t10k-images", "claims"]);
        }
    }
}
