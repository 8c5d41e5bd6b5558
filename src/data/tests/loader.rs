use std::collections::HashSet;

use super::fixtures::{Folder, counting, png};
use super::*;

/// Each sample, and its target, is its own index.
fn numbered(folder: &Folder, samples: usize) -> Dataset {
    numbered_on(1, folder, samples)
}

fn numbered_on(threads: usize, folder: &Folder, samples: usize) -> Dataset {
    let path = folder.dataset(&[samples], &[samples], &counting(samples));
    let loading = Loading { threads, ..Loading::default() };
    open(&path, &Task { loading, ..task(Shape::Features(1), 1, Loss::Mse) }).unwrap()
}

/// Each batch's samples, and the rows of its step.
fn shares(dataset: &Dataset, schedule: Schedule) -> Vec<(Vec<usize>, usize)> {
    let mut loader = Loader::start(dataset.clone(), schedule).unwrap();
    let mut shares = Vec::new();
    for _ in 0..schedule.steps as usize * schedule.accumulate {
        let batch = loader.next().unwrap();
        assert_eq!((batch.x.len(), &batch.x), (batch.rows, &batch.values));
        shares.push((batch.x.iter().map(|&index| index as usize).collect(), batch.step_rows));
    }
    assert_eq!(loader.next().unwrap_err().kind(), ErrorKind::Runtime);
    shares
}

#[test]
fn five_samples_on_two_ranks_are_each_used_once_an_epoch() {
    let dataset = numbered(&Folder::new(), 5);
    let of = |rank| shares(&dataset, Schedule { rank, ranks: 2, ..in_order(4, 3) });
    assert_eq!(of(0), [(vec![0, 1], 4), (vec![4], 1), (vec![0, 1], 4)]);
    assert_eq!(of(1), [(vec![2, 3], 4), (vec![], 1), (vec![2, 3], 4)]);
}

#[test]
fn parts_and_shares_join_into_the_batches_of_one_rank() {
    let dataset = numbered(&Folder::new(), 23);
    for batch in [1, 7, 23, usize::MAX] {
        let alone = Schedule { shuffle: Some(3), ..in_order(batch, 9) };
        let expected = shares(&dataset, alone);
        for (ranks, accumulate) in [(1, 3), (2, 1), (3, 2), (5, 9)] {
            let schedule = Schedule { ranks, accumulate, ..alone };
            let by_rank: Vec<_> =
                (0..ranks).map(|rank| shares(&dataset, Schedule { rank, ..schedule })).collect();
            for (step, (samples, step_rows)) in expected.iter().enumerate() {
                let mut joined = Vec::new();
                for part in step * accumulate..(step + 1) * accumulate {
                    let sizes: Vec<_> = by_rank.iter().map(|all| all[part].0.len()).collect();
                    assert!(sizes.is_sorted_by(|a, b| a >= b) && sizes[0] - sizes[ranks - 1] <= 1);
                    assert!(by_rank.iter().all(|all| all[part].1 == *step_rows));
                    joined.extend(by_rank.iter().flat_map(|all| all[part].0.iter().copied()));
                }
                assert_eq!(&joined, samples);
            }
            let largest = by_rank.iter().flatten().map(|share| share.0.len()).max();
            assert_eq!(largest, Some(schedule.largest_share(23)));
        }
    }
}

#[test]
fn the_order_depends_on_seed_and_epoch_only() {
    let dataset = numbered(&Folder::new(), 30);
    let order = |seed, batch: usize| -> Vec<usize> {
        let steps = 2 * 30_usize.div_ceil(batch) as u64;
        let schedule = Schedule { shuffle: Some(seed), ..in_order(batch, steps) };
        shares(&dataset, schedule).into_iter().flat_map(|share| share.0).collect()
    };
    let mut two_epochs = order(1, 30);
    assert_eq!(two_epochs, order(1, 7));
    assert_ne!(two_epochs, order(2, 30));
    assert_ne!(two_epochs[..30], two_epochs[30..]);
    for epoch in two_epochs.chunks_mut(30) {
        epoch.sort_unstable();
        assert!(epoch.iter().copied().eq(0..30));
    }
}

#[test]
fn every_order_is_about_as_likely() {
    let schedule = Schedule { shuffle: Some(0), ..in_order(3, 1200) };
    let epochs = shares(&numbered(&Folder::new(), 3), schedule);
    let orders: HashSet<_> = epochs.iter().collect();
    assert_eq!(orders.len(), 6);
    // 200 each, with a deviation of 13.
    for order in orders {
        assert!((150..250).contains(&epochs.iter().filter(|&epoch| epoch == order).count()));
    }
}

#[test]
fn several_threads_give_the_batches_of_one() {
    let schedule = Schedule { shuffle: Some(1), accumulate: 3, ranks: 2, ..in_order(7, 200) };
    let [one, many] = [1, 5].map(|threads| numbered_on(threads, &Folder::new(), 23));
    assert_eq!(shares(&many, schedule), shares(&one, schedule));
}

#[test]
fn a_late_start_gives_the_same_batches_at_once() {
    let dataset = numbered(&Folder::new(), 23);
    let schedule = Schedule { shuffle: Some(1), accumulate: 2, ..in_order(7, 9) };
    let all = shares(&dataset, schedule);
    for done in 0..=10 {
        let mut loader = Loader::start_after(dataset.clone(), schedule, done as u64).unwrap();
        for (samples, _) in all.iter().skip(2 * done) {
            assert!(loader.next().unwrap().x.iter().map(|&x| x as usize).eq(samples.clone()));
        }
        assert!(loader.next().is_err());
    }
    let mut loader = Loader::start_after(dataset, in_order(22, u64::MAX), (1 << 60) + 1).unwrap();
    assert_eq!(loader.next().unwrap().x, [22.0]);
}

#[test]
fn buffers_are_recycled_and_an_endless_loader_stops_when_dropped() {
    for threads in [1, 4] {
        let dataset = numbered_on(threads, &Folder::new(), 50_000);
        let schedule = in_order(30_000, u64::MAX);
        let mut loader = Loader::start(dataset.clone(), schedule).unwrap();
        let mut buffers = HashSet::new();
        for _ in 0..12 {
            let batch = loader.next().unwrap();
            buffers.insert((batch.x.as_ptr(), batch.x.capacity() + batch.values.capacity()));
        }
        assert_eq!(buffers.len(), threads + 2);
        let held: usize = buffers.iter().map(|(_, capacity)| 4 * capacity).sum();
        assert!((held..5 * held / 2).contains(&(Loader::bytes(&dataset, &schedule) as usize)));
    }
}

#[test]
fn a_fault_comes_in_its_turn_though_threads_run_ahead() {
    let folder = Folder::new();
    for index in 0..9 {
        folder.put(&format!("a/{index}.png"), png(index));
    }
    let loading = Loading { threads: 4, ..Loading::default() };
    let dataset = open(folder.path(), &Task { loading, ..task(image(1, 1, 1), 1, Loss::Mse) });
    folder.put("a/5.png", "gone");
    let mut loader = Loader::start(dataset.unwrap(), in_order(1, 9)).unwrap();
    for index in 0..5_u8 {
        assert_eq!(loader.next().unwrap().x, [f32::from(index) / 255.0]);
    }
    refused(loader.next(), &["5.png", "damaged"]);
}

#[test]
fn a_file_that_shrinks_in_use_is_an_error() {
    let folder = Folder::new();
    let dataset = numbered(&folder, 100);
    folder.put("data.npz", b"PK");
    let mut loader = Loader::start(dataset, in_order(10, 10)).unwrap();
    refused(loader.next(), &["data.npz", "shorter"]);
    refused(loader.next(), &["data.npz", "shorter"]);
}

#[test]
fn impossible_schedules_are_refused() {
    let dataset = numbered(&Folder::new(), 3);
    let start = |schedule| Loader::start(dataset.clone(), schedule);
    refused(start(in_order(0, 1)), &["at least 1"]);
    refused(start(Schedule { accumulate: 0, ..in_order(1, 1) }), &["at least 1"]);
    refused(start(Schedule { rank: 1, ..in_order(1, 1) }), &["no rank 1"]);
}
