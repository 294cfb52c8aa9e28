//! Tells a step that kills whoever runs it from bad luck. No I/O happens here.

use std::collections::BTreeMap;

use super::report::Report;

/// The failures that have each cost the job one restart, by the number of that restart.
#[derive(Default)]
pub(super) struct Incidents(BTreeMap<u32, Incident>);

#[derive(Default)]
struct Incident {
    step: Option<u64>,
    /// The report on its first victim, or on the first that died of an error of its own.
    report: Option<Report>,
    has_own_error: bool,
    has_ended_the_start: bool,
}

impl Incidents {
    pub fn add_victim(&mut self, restart: u32, report: &Report, is_own_error: bool) {
        let incident = self.0.entry(restart).or_default();
        if incident.report.is_none() || (is_own_error && !incident.has_own_error) {
            (incident.report, incident.has_own_error) = (Some(report.clone()), is_own_error);
        }
    }

    /// The job was at `step`, and has either healed or not.
    pub fn close(&mut self, restart: u32, step: Option<u64>, has_healed: bool) {
        let incident = self.0.entry(restart).or_default();
        (incident.step, incident.has_ended_the_start) = (step, !has_healed);
    }

    /// The report that ends the job, if one step has failed twice in the same way.
    ///
    /// A kill from outside counts only if it took the whole job, since hosts may well be taken away
    /// one after another during a long step.
    pub fn verdict(&self) -> Option<Report> {
        let incidents: Vec<_> = self.0.values().collect();
        incidents.iter().enumerate().find_map(|(at, first)| {
            let (step, report) = first.step.zip(first.report.as_ref())?;
            let repeats_it = |later: &&Incident| {
                later.step == first.step
                    && ((first.has_own_error && later.has_own_error)
                        || (first.has_ended_the_start && later.has_ended_the_start))
            };
            incidents[at + 1..].iter().any(repeats_it).then(|| Report {
                text: format!(
                    "poprun-rs: step {step} kills whoever runs it, so the job gives up. \
                     The first failure there was this one:\n{}",
                    report.text
                ),
                status: report.status,
                is_transient: false,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each incident is its step, whether its victim died of its own error, and whether it healed.
    fn verdict(history: &[(Option<u64>, bool, bool)]) -> Option<String> {
        let mut incidents = Incidents::default();
        for (restart, &(step, is_own_error, has_healed)) in (1..).zip(history) {
            let report = Report::fatal(&format!("victim {restart}"), 1);
            incidents.add_victim(restart, &report, is_own_error);
            incidents.close(restart, step, has_healed);
        }
        incidents.verdict().map(|report| report.text)
    }

    #[test]
    fn the_second_error_at_a_step_ends_the_job_with_the_first() {
        let errors = [3, 7, 7].map(|step| (Some(step), true, true));
        assert_eq!(verdict(&errors[..2]), None);
        let text = verdict(&errors).unwrap();
        assert!(text.contains("step 7 ") && text.ends_with("victim 2"));
    }

    #[test]
    fn kills_count_only_when_they_take_the_whole_job() {
        assert_eq!(verdict(&[(Some(7), false, true); 5]), None);
        assert!(verdict(&[(Some(7), false, false); 2]).is_some());
    }

    #[test]
    fn a_program_that_counts_no_steps_is_always_retried() {
        assert_eq!(verdict(&[(None, true, false); 5]), None);
    }
}
