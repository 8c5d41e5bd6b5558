//! The folder that `--profile` names, and the two files in it.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::options::{check_output, resolved, while_running};
use super::{Start, TrainOptions};
use crate::comm::Communicator;
use crate::data::{OutputFile, would_be_a_class};
use crate::error::ensure;
use crate::nn::Model;
use crate::profile::{Recording, Report};
use crate::{Error, Result};

const REPORT: &str = "report.html";
const TRACE: &str = "trace.json";
/// The least and the most seconds of steps between the profiles of a run that goes on. Within these,
/// each comes when the run is twice as old. Writing one takes up to a tenth of a second.
const WRITE_EVERY: [f64; 2] = [10.0, 60.0];

pub(super) struct Profile {
    folder: PathBuf,
    /// Whether this rank made it.
    is_new: bool,
    title: String,
    subtitle: String,
    /// The seconds of steps after which it is written next. The first time is after one step.
    due: f64,
}

impl Profile {
    /// Has rank 0 create the folder if need be, and prove that it can be written.
    pub fn open(
        comm: &Communicator,
        folder: &Path,
        model: &Model,
        options: &TrainOptions,
    ) -> Result<Self> {
        ensure!(
            !folder.as_os_str().is_empty(),
            "the --profile path is empty; give a folder's name"
        );
        let (title, subtitle) = (model.origin.clone(), String::new());
        let mut profile =
            Self { folder: folder.to_owned(), is_new: false, title, subtitle, due: 0.0 };
        if comm.rank() != 0 {
            return Ok(profile);
        }
        let TrainOptions { data, eval, init, plan, save, save_best, .. } = options;
        let mut create = || {
            ensure!(
                folder.is_dir() || !folder.exists(),
                "this is a file, but --profile takes a folder; choose another name"
            );
            ensure!(
                !data.iter().chain(eval).any(|data| would_be_a_class(&resolved(folder), data)),
                "a folder there would be read as a class of the images; choose another for --profile"
            );
            profile.is_new = !folder.exists();
            fs::create_dir_all(folder).map_err(|error| {
                Error::input(format!(
                    "cannot create it: {error}; choose another folder for --profile"
                ))
            })
        };
        create().map_err(|error| error.at(folder.display()))?;
        let [data, eval, init, plan] = [data, eval, init, plan].map(Option::as_deref);
        for path in [REPORT, TRACE].map(|name| folder.join(name)) {
            check_output(comm, &path, &[data, eval, init, plan, Some(Path::new(&model.origin))])?;
            ensure!(
                save.iter().chain(save_best).all(|weights| resolved(weights) != resolved(&path)),
                "{}: --profile writes that file; give the weights another name",
                path.display()
            );
        }
        Ok(profile)
    }

    /// Takes what the report says of the run.
    pub fn describe(&mut self, start: &Start, options: &TrainOptions, batch: usize) {
        let Start { pids, parameters, device, kernels, gpu, route, .. } = start;
        let (device, dtype) = (gpu.as_deref().unwrap_or(device), options.precision);
        let ranks = match pids.len() {
            1 => "1 rank".to_owned(),
            ranks => format!("{ranks} ranks over {}", route.transport),
        };
        let sync = options.sync.map(|sync| format!(" · --sync {sync}")).unwrap_or_default();
        let parameters = match *parameters as f64 {
            millions @ 1e6.. => format!("{:.1}M", millions / 1e6),
            thousands @ 1e4.. => format!("{:.0}k", thousands / 1e3),
            few => few.to_string(),
        };
        self.subtitle = format!(
            "{parameters} parameters · batch {batch} · {ranks} · {device} ({kernels}, {dtype}){sync}"
        );
    }

    /// Whether a run that has stepped for so long should write it, lest it be killed with none.
    pub fn is_due(&self, seconds: f64) -> bool {
        seconds >= self.due
    }

    pub fn postpone(&mut self, seconds: f64) {
        self.due = seconds + seconds.clamp(WRITE_EVERY[0], WRITE_EVERY[1]);
    }

    /// Replaces both files, each atomically. The report comes first, since it says most.
    pub fn write(
        &self,
        recording: &Recording,
        warning: Option<&str>,
        verdict: Option<&str>,
    ) -> Result<()> {
        let report = Report::new(recording, &self.title, &self.subtitle);
        let report = warning.into_iter().fold(report, Report::with_warning);
        let report = verdict.into_iter().fold(report, Report::with_verdict);
        self.write_file(REPORT, |file| write!(file, "{report}"))?;
        self.write_file(TRACE, |file| recording.write_trace(file))
    }

    fn write_file(
        &self,
        name: &str,
        fill: impl FnOnce(&mut OutputFile) -> io::Result<()>,
    ) -> Result<()> {
        let mut file = OutputFile::create(&self.folder.join(name)).map_err(while_running)?;
        fill(&mut file).map_err(while_running)?;
        file.commit()
    }
}

impl Drop for Profile {
    /// A run that is refused leaves no folder. This fails, as it should, if there is anything in it.
    fn drop(&mut self) {
        if self.is_new {
            let _ = fs::remove_dir(&self.folder);
        }
    }
}
