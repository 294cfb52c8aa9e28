//! Where and how often a run is saved, and what makes it this run and no other.

use std::fmt::Display;
use std::num::NonZeroU64;
use std::path::PathBuf;

use super::settings::Settings;

/// What to do when the folder already holds a run. A restart of the same job always resumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Existing {
    /// Refuse to start.
    #[default]
    Refuse,
    /// Carry on from its newest good checkpoint, or from the beginning if it has none.
    Resume,
    /// Start from the beginning, and remove it once the new run is under way.
    Overwrite,
}

/// How a program's users ask for things, for the messages that advise them.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Wording {
    /// Empty if the same command resumes.
    pub resume: &'static str,
    pub overwrite: &'static str,
    pub folder: &'static str,
}

impl Default for Wording {
    fn default() -> Self {
        Self {
            resume: "Existing::Resume",
            overwrite: "Existing::Overwrite",
            folder: "a folder",
        }
    }
}

/// The options of a [`Recovery`](super::Recovery). Every instance gives the same.
#[derive(Clone, Debug, Default)]
pub struct RecoveryOptions {
    pub(super) folder: Option<PathBuf>,
    pub(super) scratch_name: Option<String>,
    pub(super) existing: Existing,
    pub(super) wording: Wording,
    pub(super) every_steps: Option<NonZeroU64>,
    pub(super) settings: Settings,
    pub(super) adjustable_settings: Settings,
    pub(super) companions: &'static [&'static str],
    pub(super) results: &'static [&'static str],
    pub(super) products: &'static [&'static str],
}

impl RecoveryOptions {
    /// Saves to `path`. Without this, checkpoints last only as long as the job, for its restarts.
    pub fn folder(mut self, path: impl Into<PathBuf>, existing: Existing) -> Self {
        self.folder = Some(path.into());
        self.existing = existing;
        self
    }

    /// Saves after every so many steps. With `None`, the default, saving takes 1% of the time.
    pub fn every(mut self, steps: Option<NonZeroU64>) -> Self {
        self.every_steps = steps;
        self
    }

    /// Records a setting that cannot change: a checkpoint made with another value is refused.
    pub fn setting(mut self, name: &str, value: impl Display) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// Records a setting that may change when the run is resumed. The change is reported.
    pub fn adjustable_setting(mut self, name: &str, value: impl Display) -> Self {
        self.adjustable_settings
            .insert(name.into(), value.to_string());
        self
    }

    /// The settings of both kinds, which all instances must share.
    #[doc(hidden)]
    pub fn all_settings(&self) -> Settings {
        let mut all = self.settings.clone();
        all.extend(self.adjustable_settings.clone());
        all
    }

    /// Keeps this run apart from the job's other runs that have no folder.
    pub(crate) fn scratch_name(mut self, name: String) -> Self {
        self.scratch_name = Some(name);
        self
    }

    /// Where checkpoints go: the user's folder, or else the launcher's, if the job may restart.
    pub(super) fn root(&self) -> Option<PathBuf> {
        let name = self.scratch_name.as_deref().unwrap_or("run");
        let scratch = || Some(scratch_folder()?.join(name));
        self.folder.clone().or_else(scratch)
    }

    /// Makes messages name the program's own options.
    #[doc(hidden)]
    pub fn wording(mut self, wording: Wording) -> Self {
        self.wording = wording;
        self
    }

    /// Names the run's other files, which [`Existing`] covers too. Companions go wherever a
    /// checkpoint is sent, and the first is there from the start. Results are those of a finished
    /// run. They and the products are made again from a checkpoint.
    #[doc(hidden)]
    pub fn files(
        mut self,
        companions: &'static [&'static str],
        results: &'static [&'static str],
        products: &'static [&'static str],
    ) -> Self {
        (self.companions, self.results, self.products) = (companions, results, products);
        self
    }
}

/// The launcher's folder on this host, which lasts through the job's restarts, if it may have any.
#[doc(hidden)]
pub fn scratch_folder() -> Option<PathBuf> {
    std::env::var_os("POPRUN_SCRATCH").map(PathBuf::from)
}
