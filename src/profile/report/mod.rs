//! The report: one page of HTML, with no script and nothing to fetch.

mod plots;
mod tables;
mod text;

use std::fmt::{self, Display, Formatter};

use self::text::{Grouped, Text};
use super::history::Bin;
use super::words::{bytes, percent, time};
use super::{Analysis, Phase, Recording, analyze};

/// Of a run too long to plot step by step, this many of the last steps are.
const LAST_STEPS: usize = 120;

/// A recording's findings and plots. It displays as a whole HTML file.
#[derive(Clone, Debug)]
pub struct Report<'a> {
    recording: &'a Recording,
    title: &'a str,
    subtitle: &'a str,
    warning: Option<&'a str>,
    verdict: Option<&'a str>,
}

impl<'a> Report<'a> {
    /// The title names the run, and the subtitle its settings. All words are shown as text.
    pub fn new(recording: &'a Recording, title: &'a str, subtitle: &'a str) -> Self {
        Self { recording, title, subtitle, warning: None, verdict: None }
    }

    /// The same, with a line above the findings, such as why the run failed.
    #[must_use]
    pub fn with_warning(self, warning: &'a str) -> Self {
        Self { warning: Some(warning), ..self }
    }

    /// The same, with a line below the findings on whether another device would help.
    #[must_use]
    pub fn with_verdict(self, verdict: &'a str) -> Self {
        Self { verdict: Some(verdict), ..self }
    }

    fn findings(&self, f: &mut Formatter<'_>, analysis: &Analysis) -> fmt::Result {
        writeln!(f, "<section id=findings><h2>Findings</h2>")?;
        for finding in &analysis.findings {
            let (kind, share) = (finding.cause.kind(), percent(finding.share));
            writeln!(
                f,
                "<article class='finding {kind}'><b>{share}</b><div><h3>{}</h3><p>{}</p></div></article>",
                kind.replace('_', " "),
                Text(&finding.message)
            )?;
        }
        if analysis.findings.is_empty() {
            let words = match analysis.steps {
                0 => "It takes two steps to tell, since the first is set apart.",
                _ => "None: not communication, a late rank, data or a periodic spike.",
            };
            writeln!(f, "<p class=clear>{words}</p>")?;
        }
        analysis.caveat().iter().try_for_each(|it| writeln!(f, "<p>{it}</p>"))?;
        self.verdict.iter().try_for_each(|it| writeln!(f, "<p id=verdict>{}</p>", Text(it)))?;
        writeln!(f, "</section>")
    }

    fn figures(&self, f: &mut Formatter<'_>, analysis: &Analysis) -> fmt::Result {
        let Analysis { first_steps, first_time, step, hidden_communication, .. } = *analysis;
        let mean = self.recording.totals_after(first_steps as usize).mean();
        let rate = mean.samples * analysis.ranks.len() as f64 / mean.whole;
        let first = match first_steps {
            1 => "the first step, set apart".to_owned(),
            _ => format!("the first {first_steps} steps, set apart"),
        };
        let rate_text =
            if rate < 1e3 { format!("{rate:.1}") } else { Grouped(rate as u64).to_string() };
        let figures = [
            (true, Grouped(self.recording.steps).to_string(), "steps"),
            (!step.is_zero(), time(step.as_secs_f64()), "a step"),
            (rate > 0.0, rate_text, "samples a second"),
            (mean.sent > 0.0, bytes(mean.sent), "sent by a rank in a step"),
            (
                !hidden_communication.is_zero(),
                time(hidden_communication.as_secs_f64()),
                "of communication hidden",
            ),
            (first_steps > 0, time(first_time.as_secs_f64()), &first),
        ];
        write!(f, "<dl>")?;
        for (_, value, name) in figures.iter().filter(|figure| figure.0) {
            write!(f, "<div><dt>{name}</dt><dd>{value}</dd></div>")?;
        }
        writeln!(f, "</dl>")
    }

    fn plots(&self, f: &mut Formatter<'_>, analysis: &Analysis) -> fmt::Result {
        let history = &self.recording.history;
        let grain = match history.grain {
            1 => String::new(),
            steps => format!(" <small>means of {} steps</small>", Grouped(steps)),
        };
        writeln!(f, "<div class=plots>")?;
        if history.bins.iter().any(|bin| bin.loss().is_some()) {
            writeln!(f, "<section id=loss><h2>Loss{grain}</h2>")?;
            plots::loss(f, &history.bins)?;
            writeln!(f, "</section>")?;
        }
        writeln!(f, "<section id=steps><h2>Step times{grain}</h2>")?;
        plots::steps(f, &history.bins, analysis.first_steps)?;
        writeln!(f, "</section>")?;
        if history.grain > 1 {
            let last = history.recent.range(history.recent.len() - LAST_STEPS..);
            writeln!(f, "<section id=last-steps><h2>The last {LAST_STEPS} steps</h2>")?;
            plots::steps(f, &Vec::from_iter(last.map(|&point| Bin::of(point, None))), 0)?;
            writeln!(f, "</section>")?;
        }
        write!(f, "</div><ul class=legend>")?;
        for phase in Phase::ALL.map(Phase::name).into_iter().chain(["untimed"]) {
            write!(f, "<li><i class={phase}></i>{phase}</li>")?;
        }
        writeln!(f, "</ul>")
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (analysis, title) = (analyze(self.recording), Text(self.title));
        writeln!(
            f,
            "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
             <meta http-equiv=Content-Security-Policy \
             content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <meta name=viewport content='width=device-width, initial-scale=1'>\n\
             <title>{title}: gradwire profile</title>\n<style>\n{}</style>\n\
             <header><h1>{title}</h1><p>{}</p></header>",
            include_str!("style.css"),
            Text(self.subtitle)
        )?;
        self.warning.iter().try_for_each(|it| writeln!(f, "<p id=warning>{}</p>", Text(it)))?;
        self.findings(f, &analysis)?;
        if self.recording.steps > 0 {
            self.figures(f, &analysis)?;
            self.plots(f, &analysis)?;
        }
        if analysis.steps > 0 {
            tables::ranks(f, &analysis.ranks)?;
            tables::layers(f, &analysis.layers)?;
        }
        writeln!(f, "</html>")
    }
}
