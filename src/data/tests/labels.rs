use super::fixtures::Folder;
use super::*;
use crate::ops::Loss::{Bce, BceWithLogits, CrossEntropy, Mse};

/// Two samples with these labels.
fn labelled(shape: &[usize], y: &[f32], outputs: usize, loss: Loss) -> Result<Dataset> {
    open(&Folder::new().dataset(&[2, 1], shape, y), &task(Shape::Features(1), outputs, loss))
}

#[test]
fn class_numbers_are_classes_only_for_cross_entropy() {
    for shape in [&[2][..], &[2, 1]] {
        let dataset = labelled(shape, &[2.0, 0.0], 3, CrossEntropy).unwrap();
        let batch = load(&dataset).unwrap();
        assert!(dataset.has_classes());
        assert_eq!((batch.classes, batch.values), (vec![2, 0], vec![]));
    }
}

#[test]
fn other_labels_are_values() {
    let cases: [(&[usize], &[f32], Loss, bool); 7] = [
        (&[2], &[1.0, 0.0], BceWithLogits, true),
        (&[2, 1], &[0.9, 0.1], Bce, true),
        (&[2], &[1.0, 0.0], Mse, true),
        (&[2], &[2.0, 0.0], Mse, false),
        (&[2], &[-7.5, 0.5], Mse, false),
        (&[2, 2], &[1.0, 0.0, 0.0, 1.0], Mse, false),
        (&[2, 2], &[0.25, 0.75, 1.0, 0.0], CrossEntropy, true),
    ];
    for (shape, y, loss, has_classes) in cases {
        let dataset = labelled(shape, y, y.len() / 2, loss).unwrap();
        let batch = load(&dataset).unwrap();
        assert_eq!(dataset.has_classes(), has_classes);
        assert_eq!((batch.classes, batch.values), (vec![], y.to_vec()));
        assert!(dataset.warnings().is_empty());
    }
}

#[test]
fn bad_labels_name_the_sample_and_the_edit() {
    let ten = "set out_features of layer \"7\" to 10";
    let pair = |last, outputs, loss| labelled(&[2], &[0.0, last], outputs, loss);
    refused(pair(9.0, 9, CrossEntropy), &["data.npz", "label 9 of sample 1", ten]);
    refused(pair(9.0, 1, BceWithLogits), &[ten, "cross_entropy"]);
    refused(pair(9.0, 1, Bce), &[ten, "no sigmoid"]);
    refused(pair(1.0, 1, CrossEntropy), &["to 2", "bce_with_logits"]);
    refused(pair(9.0, 10, Mse), &["set loss = \"cross_entropy\"", "to 1"]);
    refused(pair(1.0, 2, BceWithLogits), &["layer \"7\" to 1"]);
    refused(pair(-1.0, 3, CrossEntropy), &["label -1 of sample 1", "negative"]);
    refused(pair(-1.0, 1, BceWithLogits), &["label -1 ", "0 to 1"]);
    refused(pair(0.1, 3, CrossEntropy), &["label 0.1 of", "mse"]);
    refused(pair(1.5, 1, Bce), &["label 1.5 ", "0 to 1"]);
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        refused(pair(value, 1, Mse), &["sample 1", "not finite"]);
        refused(pair(value, 3, CrossEntropy), &["sample 1", "not finite"]);
    }
    refused(labelled(&[2], &[1.0, 3.0], 3, CrossEntropy), &["not from 1"]);
    refused(labelled(&[3], &[0.0; 3], 1, Mse), &["2 samples", "[3]"]);
    refused(labelled(&[2, 10], &[0.0; 20], 3, Mse), &[ten]);
    refused(labelled(&[2, 0], &[], 3, Mse), &["empty"]);
    refused(labelled(&[2, 2], &[0.0, 1.0, 2.0, -1.0], 2, CrossEntropy), &["label 2 of sample 1"]);
}

#[test]
fn the_last_of_many_evaluation_labels_is_checked() {
    let (folder, other) = (Folder::new(), Folder::new());
    let mut y = vec![0.0; 20_000];
    let data = folder.dataset(&[y.len()], &[y.len()], &y);
    y[19_999] = 2.0;
    let eval = other.dataset(&[y.len()], &[y.len()], &y);
    let task = task(Shape::Features(1), 2, CrossEntropy);
    refused(
        open_training(Some(&data), Some(&eval), &task),
        &["sample 19999", eval.to_str().unwrap()],
    );
}

#[test]
fn probabilities_that_do_not_sum_to_one_earn_a_warning() {
    let dataset = labelled(&[2, 2], &[1.0, 0.0, 1.0, 1.0], 2, CrossEntropy).unwrap();
    assert!(dataset.warnings()[0].contains("sample 1 sum to 2.000"));
}
