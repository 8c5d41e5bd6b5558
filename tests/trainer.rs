//! The trainer as a library, with ranks that are threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gradwire::comm::{Communicator, Config};
use gradwire::nn::Model;
use gradwire::train::{Event, Summary, SyncMode, TrainOptions, train};
use gradwire::{Error, ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

/// Those of `fashion` that have parameters: two convs, and then two linear layers.
const LAYERS: [&str; 4] = ["0", "2", "5", "7"];

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[allow(unsafe_code, reason = "an allocator cannot be written without it")]
// SAFETY: every call goes on to the system's allocator, unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Trains on two threads, each with options that `adjust` may change.
fn on_two_ranks(
    adjust: impl Fn(usize, &mut TrainOptions) + Sync,
    observe: impl Fn(usize, Event<'_>) -> Result<()> + Sync,
) -> Vec<Result<Summary>> {
    let model = Model::open("fashion").unwrap();
    let run = |mut comm: Communicator| {
        let (rank, mut options) = (comm.rank(), TrainOptions::default());
        options.settings.steps = Some(40);
        adjust(rank, &mut options);
        train(&model, &options, &mut comm, |event| observe(rank, event))
    };
    std::thread::scope(|scope| {
        let group = Communicator::local_group(2, &Config::default()).unwrap();
        let threads: Vec<_> = group.into_iter().map(|comm| scope.spawn(|| run(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Fails if this thread has allocated since the step before. The first step counts the start-up.
fn assert_no_allocations(event: Event<'_>) -> Result<()> {
    if let Event::Step(step) = event {
        let allocations = ALLOCATIONS.replace(0);
        assert_eq!(allocations > 0, step.step == 1, "{allocations} in step {}", step.step);
    }
    Ok(())
}

#[test]
fn steps_allocate_nothing() {
    let folder = tempfile::tempdir().unwrap();
    for (sync, scatter_from) in [("dense", "null"), ("factors", "0"), ("shard", "null")] {
        let mode = |layer| if layer < 2 { "dense" } else { sync };
        let layers = LAYERS.iter().enumerate();
        let layers: Vec<_> = layers
            .map(|(at, name)| serde_json::json!({ "layer": name, "sync": mode(at) }))
            .collect();
        let (path, layers) = (folder.path().join(sync), serde_json::Value::from(layers));
        std::fs::write(&path, format!(r#"{{"plan": {layers}, "scatter_from": {scatter_from}}}"#))
            .unwrap();
        let adjust = |_, options: &mut TrainOptions| {
            (options.threads, options.settings.accumulate) = (Some(2), Some(2));
            (options.plan, options.stop) = (Some(path.clone()), Some(Arc::default()));
        };
        let results = on_two_ranks(adjust, |_, event| assert_no_allocations(event));
        assert!(results.into_iter().all(|summary| summary.unwrap().steps == 40));
    }
}

#[test]
fn steps_with_batch_norm_and_residuals_allocate_nothing() {
    let text = "input = [2, 4, 4]\nloss = 'mse'\nlayer = [{ type = 'batch_norm2d' }, \
                { type = 'residual', body = [{ type = 'batch_norm2d' }] }, { type = 'relu' }, \
                { type = 'residual', body = [{ type = 'max_pool2d', kernel_size = 1 }] }]";
    let (model, plan) =
        (Model::parse(text, "m.toml").unwrap(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&plan, r#"{"plan": []}"#).unwrap();
    let mut options = TrainOptions::default();
    (options.settings.steps, options.plan) = (Some(4), Some(plan.path().to_owned()));
    std::thread::scope(|scope| {
        for mut comm in Communicator::local_group(2, &Config::default()).unwrap() {
            let (model, options) = (&model, &options);
            scope.spawn(move || train(model, options, &mut comm, assert_no_allocations).unwrap());
        }
    });
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn steps_allocate_nothing() {
        let mut options = TrainOptions::default();
        options.device = gradwire::train::Device::Cuda(0);
        let settings = &mut options.settings;
        (settings.steps, settings.batch, settings.accumulate) = (Some(4), Some(3), Some(2));
        let (model, mut comm) = (Model::open("fashion").unwrap(), Communicator::single());
        for sync in [SyncMode::Dense, SyncMode::Factors] {
            options.sync = Some(sync);
            assert_eq!(train(&model, &options, &mut comm, assert_no_allocations).unwrap().steps, 4);
        }
    }
}

#[test]
fn time_between_steps_counts() {
    const PAUSE: Duration = Duration::from_millis(50);
    let adjust = |_, options: &mut TrainOptions| options.settings.steps = Some(3);
    let results = on_two_ranks(adjust, |_, event| {
        if let Event::Step(step) = event {
            assert!(step.step == 1 || step.time >= PAUSE, "{step:?}");
            std::thread::sleep(PAUSE);
        }
        Ok(())
    });
    for summary in results {
        assert!(summary.unwrap().samples_per_second <= 64.0 / PAUSE.as_secs_f64());
    }
}

#[test]
fn an_observers_error_stops_every_rank_with_its_reason() {
    let results = on_two_ranks(
        |_, _| {},
        |rank, event| match event {
            Event::Step(step) if rank == 1 && step.step == 3 => {
                Err(Error::new(ErrorKind::Runtime, "enough"))
            }
            _ => Ok(()),
        },
    );
    let messages: Vec<_> =
        results.into_iter().map(|result| result.unwrap_err().to_string()).collect();
    assert_eq!(messages, ["rank 1: enough", "enough"]);
}

#[test]
fn ranks_with_other_settings_are_refused() {
    let adjust = |rank, options: &mut TrainOptions| options.settings.lr = Some([1e-3, 2e-3][rank]);
    for result in on_two_ranks(adjust, |_, event| panic!("{event:?}")) {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        let difference = "--lr: rank 0 has 0.001, but rank 1 has 0.002";
        assert!(error.to_string().contains(difference), "{error}");
    }
}

#[test]
fn a_save_that_fails_at_the_end_fails_every_rank() {
    let folder = tempfile::tempdir().unwrap();
    let results = on_two_ranks(
        |_, options| options.save = Some(folder.path().join("w.safetensors")),
        |rank, event| {
            if rank == 0 && matches!(event, Event::Start(_)) {
                std::fs::remove_dir(folder.path()).unwrap();
            }
            Ok(())
        },
    );
    for error in results.into_iter().map(Result::unwrap_err) {
        assert!(error.kind() == ErrorKind::Runtime && error.to_string().contains("w.safetensors"));
    }
}

#[test]
fn one_ranks_flag_stops_all_and_an_evaluation_that_it_cut_short_is_made_up() {
    let (folder, flag) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
    let data = folder.path().join("data");
    let (x, y) = (vec![0; 4 * 784 * size_of::<f32>()], [0, 1, 2, 3]);
    let tensors =
        [("x", Dtype::F32, vec![4, 1, 28, 28], &x[..]), ("y", Dtype::U8, vec![4], &y[..])];
    let views = tensors
        .map(|(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape, bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &data).unwrap();
    let plan = LAYERS
        .map(|name| serde_json::json!({ "layer": name, "sync": SyncMode::Dense.to_string() }));
    std::fs::write(folder.path().join("plan"), serde_json::json!({ "plan": plan }).to_string())
        .unwrap();

    let adjust = |rank, options: &mut TrainOptions| {
        (options.data, options.eval) = (Some(data.clone()), Some(data.clone()));
        (options.settings.batch, options.settings.steps) = (Some(2), Some(5));
        (options.checkpoint, options.resume) = (Some(folder.path().join("kept")), true);
        (options.plan, options.save) =
            ["plan", "weights"].map(|it| Some(folder.path().join(it))).into();
        options.stop = (rank == 1).then(|| Arc::clone(&flag));
    };
    let evaluated = Mutex::new(Vec::new());
    let observe = |rank, event: Event<'_>| {
        match event {
            // The second epoch's last step is reported just before its evaluation.
            Event::Step(step) if rank == 1 && step.step == 4 => flag.store(true, Ordering::Relaxed),
            Event::Evaluation(it) if rank == 0 => evaluated.lock().unwrap().push(it.step),
            _ => {}
        }
        Ok(())
    };
    let endings = || {
        let summaries = on_two_ranks(adjust, observe).into_iter().map(Result::unwrap);
        summaries.map(|it| (it.steps, it.is_stopped)).collect::<Vec<_>>()
    };
    assert_eq!(endings(), [(4, true); 2]);
    assert_eq!(*evaluated.lock().unwrap(), [2]);
    assert!(!folder.path().join("weights").exists());
    flag.store(false, Ordering::Relaxed);
    assert_eq!(endings(), [(5, false); 2]);
    assert_eq!(*evaluated.lock().unwrap(), [2, 4, 5]);
}

#[test]
fn saving_is_no_part_of_a_steps_time() {
    const PAUSE: Duration = Duration::from_millis(300);
    let (folder, mut options) = (tempfile::tempdir().unwrap(), TrainOptions::default());
    (options.checkpoint, options.checkpoint_every) = (Some(folder.path().into()), Some(1));
    (options.settings.steps, options.settings.batch) = (Some(2), Some(1));
    let (model, mut saved) = (Model::open("fashion").unwrap(), None::<Instant>);
    train(&model, &options, &mut Communicator::single(), |event| {
        match (event, saved) {
            (Event::Checkpoint(_), None) => {
                std::thread::sleep(PAUSE);
                saved = Some(Instant::now());
            }
            (Event::Step(step), Some(saved)) => assert!(step.time <= saved.elapsed(), "{step:?}"),
            _ => {}
        }
        Ok(())
    })
    .unwrap();
    assert!(saved.is_some());
}
