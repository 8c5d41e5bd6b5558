use super::*;

fn generate(task: &Task) -> Batch {
    let (dataset, evaluation) = open_training(None, None, task).unwrap();
    assert!(dataset.len() == 1024 && evaluation.is_none());
    load(&dataset).unwrap()
}

#[test]
fn it_depends_on_the_seed_alone_and_is_centred() {
    let task = task(image(3, 8, 8), 1, Loss::BceWithLogits);
    let x = generate(&task).x;
    assert_eq!(x, generate(&task).x);
    assert_ne!(x, generate(&Task { seed: 1, ..task }).x);
    assert_ne!(x[..192], x[2 * 192..3 * 192]);
    assert!((x.iter().sum::<f32>() / x.len() as f32).abs() < 0.01);
}

#[test]
fn the_nearest_of_a_few_samples_has_the_same_targets() {
    for input in [Shape::Features(20), image(1, 28, 28), image(5, 1, 9), image(30, 1, 1)] {
        for (loss, outputs) in [(Loss::CrossEntropy, 100), (Loss::Bce, 1), (Loss::Mse, 7)] {
            let batch = generate(&task(input, outputs, loss));
            let samples: Vec<_> = batch.x.chunks(input.len()).collect();
            let target = |row: usize| match loss {
                Loss::CrossEntropy => vec![batch.classes[row] as f32],
                _ => batch.values[row * outputs..][..outputs].to_vec(),
            };
            let distance = |a: usize, b: usize| -> f32 {
                samples[a].iter().zip(samples[b]).map(|(a, b)| (a - b).powi(2)).sum()
            };
            assert_ne!(target(0), target(1));
            for row in 30..130 {
                let nearest =
                    (0..30).min_by(|&a, &b| distance(a, row).total_cmp(&distance(b, row)));
                assert_eq!(target(nearest.unwrap()), target(row), "{input} {loss:?}");
            }
        }
    }
}

#[test]
fn cross_entropy_of_one_output_has_nothing_to_learn() {
    let task = task(Shape::Features(2), 1, Loss::CrossEntropy);
    refused(open_training(None, None, &task), &["always 0", "bce_with_logits"]);
}
