//! The command line.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use gradwire::comm::{Algorithm, Communicator, Config, Transport};
use gradwire::nn::{Model, OptimizerKind, RateSchedule};
use gradwire::train::{Device, Precision, PredictOptions, SyncMode, TrainOptions, fair_threads};
use gradwire::{Error, ErrorKind, Result};

use crate::launch::{self, Failure, Saves};

/// Trains and runs neural networks across ranks, on tuned kernels.
#[derive(Parser)]
#[command(name = "gradwire", version, args_override_self = true, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model
    Train(Box<Train>),
    /// Run a trained model over some data
    Predict(Predict),
    /// Predict whether more devices will help, and choose how each layer is kept in step
    Plan(crate::plan::Plan),
    /// Print a built-in model as a model file
    Model {
        /// A built-in model, such as discriminator, vgg19 or resnet18
        name: String,
    },
    /// Time a kernel or a collective
    Bench(crate::bench::Bench),
    /// List the processor and GPUs, and check every kernel and link
    Doctor(crate::doctor::Doctor),
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
#[command(
    after_help = "A model file's [train] table replaces these defaults, and flags win over both."
)]
pub struct Train {
    /// A built-in model, or a model file
    #[arg(long, value_name = "NAME|FILE", default_value = "discriminator")]
    pub model: PathBuf,
    /// A folder of images, IDX files or CIFAR-10, or a safetensors or npz file [default: a generated task]
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// Data to evaluate after each epoch [default: the test split of --data]
    #[arg(long, value_name = "PATH")]
    eval: Option<PathBuf>,
    /// Weights to start from, as safetensors or a checkpoint
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// Where to write the weights at the end, as safetensors
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Where to keep the weights of the best evaluation, by accuracy or else by loss
    #[arg(long, value_name = "FILE")]
    save_best: Option<PathBuf>,
    /// A folder for checkpoints: after each epoch, at the end, and at Ctrl-C or SIGTERM
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// The steps between checkpoints [default: an epoch]
    #[arg(long, value_name = "STEPS")]
    checkpoint_every: Option<u64>,
    /// Continue from the newest whole checkpoint, or start afresh if there is none. Its plan is
    /// kept unless --sync or --plan asks for another
    #[arg(long)]
    resume: bool,
    /// The number of updates, which go on across epochs
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<u64>,
    /// The number of passes over the data [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<u64>,
    /// The samples in one step, over all ranks [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Cut each batch into N parts to save memory, and update once; batch norm then spans a part
    /// [default: 1]
    #[arg(long, value_name = "N")]
    accumulate: Option<usize>,
    /// The seed of the initial weights and the samples' order [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take samples in file order
    #[arg(long)]
    no_shuffle: bool,
    /// adam, adamw or sgd [default: adam]
    #[arg(long, value_name = "NAME")]
    optimizer: Option<OptimizerKind>,
    /// The learning rate [default: 0.001]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    lr: Option<f64>,
    /// The decay of Adam's moments [default: 0.9,0.999]
    #[arg(long, value_name = "A,B", value_parser = list::<f64, 2>)]
    betas: Option<[f64; 2]>,
    /// Adam's epsilon [default: 1e-8]
    #[arg(long, value_name = "X")]
    eps: Option<f64>,
    /// SGD's momentum [default: 0]
    #[arg(long, value_name = "X")]
    momentum: Option<f64>,
    /// The weight decay [default: 0.01 for adamw, else 0]
    #[arg(long, value_name = "X")]
    weight_decay: Option<f64>,
    /// How the learning rate changes: constant, step (a tenth at 50% and again at 75% of the run)
    /// or cosine (to 0 at its end) [default: constant]
    #[arg(long, value_name = "NAME")]
    schedule: Option<RateSchedule>,
    /// The steps over which the learning rate rises linearly to --lr [default: 0]
    #[arg(long, value_name = "STEPS")]
    warmup: Option<u64>,
    #[command(flatten)]
    sync: Sync,
    /// Follow a plan that `gradwire plan --out` saved, and measure nothing
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// A folder for report.html, with the findings and plots, and trace.json, which Perfetto opens
    #[arg(long, value_name = "DIR")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    pub group: Group,
}

impl Train {
    pub fn saves(&self) -> Saves {
        Saves { checkpoint: self.checkpoint.is_some(), profile: self.profile.is_some() }
    }

    pub fn options(&self) -> TrainOptions {
        let mut options = TrainOptions::default();
        options.data.clone_from(&self.data);
        options.eval.clone_from(&self.eval);
        options.init.clone_from(&self.init);
        options.save.clone_from(&self.save);
        options.save_best.clone_from(&self.save_best);
        options.checkpoint.clone_from(&self.checkpoint);
        (options.checkpoint_every, options.resume) = (self.checkpoint_every, self.resume);
        options.plan.clone_from(&self.plan);
        options.profile.clone_from(&self.profile);
        (options.sync, options.replan) = (self.sync.mode(), self.sync.asks_for_auto());
        options.threads = self.group.threads;
        (options.device, options.precision) = (self.group.device, self.group.dtype);
        let settings = &mut options.settings;
        settings.steps = self.steps;
        settings.epochs = self.epochs;
        settings.batch = self.batch;
        settings.accumulate = self.accumulate;
        settings.seed = self.seed;
        settings.no_shuffle = self.no_shuffle.then_some(true);
        settings.optimizer = self.optimizer;
        settings.lr = self.lr;
        settings.betas = self.betas;
        settings.eps = self.eps;
        settings.momentum = self.momentum;
        settings.weight_decay = self.weight_decay;
        settings.schedule = self.schedule;
        settings.warmup = self.warmup;
        options
    }
}

#[derive(Args)]
pub struct Sync {
    /// How linear layers' replicas are kept in step. auto chooses for each, by predicted time
    /// [default: auto]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "dense", "factors", "shard"])]
    sync: Option<String>,
}

impl Sync {
    /// None for `auto`.
    pub fn mode(&self) -> Option<SyncMode> {
        self.sync.as_ref()?.parse().ok()
    }

    fn asks_for_auto(&self) -> bool {
        self.sync.is_some() && self.mode().is_none()
    }
}

#[derive(Args)]
pub struct Predict {
    /// A built-in model, or a model file
    #[arg(long, value_name = "NAME|FILE", default_value = "discriminator")]
    pub model: PathBuf,
    /// The weights, as safetensors
    #[arg(long, value_name = "FILE")]
    init: PathBuf,
    /// Any training data, one image, or a folder of images
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// A safetensors file for the tensor `output`, or a .csv file for classes and scores
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The samples run at once, over all ranks [default: as in training]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    #[command(flatten)]
    pub group: Group,
}

impl Predict {
    pub fn options(&self) -> PredictOptions {
        let mut options = PredictOptions::new(&self.init, &self.data, &self.out);
        options.batch = self.batch;
        options.threads = self.group.threads;
        (options.device, options.precision) = (self.group.device, self.group.dtype);
        options
    }
}

#[derive(Args)]
#[command(next_help_heading = "Group")]
pub struct Group {
    /// The number of processes to start [default: 1, or the group of torchrun, mpirun or srun]
    #[arg(long, global = true, value_name = "N")]
    pub ranks: Option<usize>,
    /// Each rank's threads [default: a fair share of the cores]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<usize>,
    /// auto, cpu, cuda or cuda:N. auto is cuda where it is built in and a GPU is present
    #[arg(long, global = true, value_name = "NAME", default_value_t = Device::Auto)]
    pub device: Device,
    /// f32, tf32 or bf16. On the CPU, tf32 means f32
    #[arg(long, global = true, value_name = "TYPE", default_value_t = Precision::F32)]
    pub dtype: Precision,
    /// How an all-reduce moves its data: auto, ring, tree or one-shot
    #[arg(long, global = true, value_name = "NAME", default_value_t = Algorithm::Auto)]
    pub algorithm: Algorithm,
    /// What carries data between ranks: auto, shm, peer (GPUs), nccl (GPUs) or mpi
    #[arg(long, global = true, value_name = "NAME", default_value_t = Transport::Auto)]
    pub transport: Transport,
    /// How long to wait for a rank that is alive but late [default: 600]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Write JSON Lines to standard output
    #[arg(long, global = true, help_heading = None)]
    json: bool,
}

impl Group {
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        (config.algorithm, config.transport) = (self.algorithm, self.transport);
        config.timeout = self.timeout.unwrap_or(config.timeout);
        config
    }

    /// Runs `job` on every rank.
    pub fn launch(&self, job: impl FnOnce(&mut Communicator) -> Result<()>) -> Result<(), Failure> {
        launch::run(self.ranks, &self.config(), job)
    }

    /// Opens a model that every rank can read for itself. Inside a job, a host that lacks the file
    /// can tell the others so.
    pub fn model(&self, path: &Path) -> Result<Model> {
        let is_stream = path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir());
        let is_shared = self.ranks > Some(1) || launch::outside_rank().is_some();
        if is_shared && (is_stream || path == Path::new("/dev/stdin")) {
            let message = format!(
                "{}: ranks cannot share a pipe or standard input; save the model to a file",
                path.display()
            );
            return Err(Error::new(ErrorKind::Input, message));
        }
        Model::open(path)
    }

    /// This rank's threads. Every rank calls this.
    pub fn threads(&self, comm: &mut Communicator) -> Result<usize> {
        fair_threads(comm).map(|fair| self.threads.unwrap_or(fair))
    }

    /// This rank's GPU, attached to `comm`, or none for the CPU. Every rank calls this.
    #[cfg(feature = "cuda")]
    pub fn gpu(&self, comm: &mut Communicator) -> Result<Option<gradwire::cuda::Device>> {
        let Device::Cuda(ordinal) = self.device.resolve(comm)? else { return Ok(None) };
        let gpu = gradwire::cuda::Device::open(ordinal)?;
        comm.attach(&gpu).map(|()| Some(gpu))
    }
}

pub fn list<T: FromStr, const N: usize>(text: &str) -> Result<[T; N], String> {
    let numbers: Option<Vec<T>> = text.split(',').map(|part| part.trim().parse().ok()).collect();
    numbers
        .and_then(|numbers| numbers.try_into().ok())
        .ok_or(format!("give {N} numbers, with commas between them"))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("give a number of seconds above 0")
}
