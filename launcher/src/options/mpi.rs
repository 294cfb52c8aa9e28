//! The mpirun words inside `--mpi-global-args` and its relatives.

use std::path::PathBuf;

use clap::ValueEnum;

use super::Binding;
use crate::error::BadOptions;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct MpiArgs {
    /// The `NAME` or `NAME=VALUE` of each `-x`.
    pub exports: Vec<String>,
    pub tag_output: bool,
    pub log_dir: Option<PathBuf>,
    pub binding: Option<Binding>,
    /// Every other option, with its values.
    pub without_effect: Vec<String>,
}

impl MpiArgs {
    pub fn parse<'a>(values: impl IntoIterator<Item = &'a str>) -> Result<Self, BadOptions> {
        let mut args = Self::default();
        for value in values {
            let words = shlex::split(value)
                .ok_or_else(|| format!("a quote is not closed in the MPI arguments {value:?}"))?;
            let mut words = words.iter().map(String::as_str).peekable();
            while let Some(option) = words.next() {
                let values = std::iter::from_fn(|| words.next_if(|word| !word.starts_with('-')));
                args.take(option, &values.collect::<Vec<_>>())?;
            }
        }
        Ok(args)
    }

    fn take(&mut self, option: &str, values: &[&str]) -> Result<(), BadOptions> {
        // mpirun takes each option with one dash or two.
        match (option.trim_start_matches('-'), values) {
            ("x", [export]) => self.exports.push(export.to_string()),
            ("x", _) => {
                return Err("each -x in the MPI arguments takes one NAME or NAME=VALUE".into());
            }
            ("mca", [name, value]) => self.exports.push(format!("OMPI_MCA_{name}={value}")),
            ("tag-output", []) => self.tag_output = true,
            ("output-filename", [folder]) => self.log_dir = Some(folder.into()),
            ("bind-to", [what]) if Binding::from_str(what, true).is_ok() => {
                self.binding = Binding::from_str(what, true).ok();
            }
            _ => self
                .without_effect
                .push([&[option], values].concat().join(" ")),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_split_as_a_shell_would() {
        let args = MpiArgs::parse([
            " -x A\n-x B='b, c=d' --mca btl_tcp_if_include lo --tag-output",
            "--output-filename out -bind-to none --allow-run-as-root",
        ]);
        let expected = MpiArgs {
            exports: ["A", "B=b, c=d", "OMPI_MCA_btl_tcp_if_include=lo"]
                .map(String::from)
                .into(),
            tag_output: true,
            log_dir: Some("out".into()),
            binding: Some(Binding::None),
            without_effect: vec!["--allow-run-as-root".into()],
        };
        assert_eq!(args.unwrap(), expected);
    }

    #[test]
    fn broken_words_are_refused() {
        for words in ["-x", "-x A B", "-x A='b"] {
            assert!(MpiArgs::parse([words]).is_err(), "{words}");
        }
    }
}
