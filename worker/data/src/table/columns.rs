//! Choosing which columns of a table are features and which hold the labels.

use anyhow::{Context, Result, bail, ensure};

use crate::raw::Request;
use crate::schema::Columns;
use crate::wording::{excerpt, listed};

pub const COLUMNS_MAX: usize = 1 << 20;
/// The names that mark a column as the label, in order of preference.
const LABEL_NAMES: [&str; 4] = ["label", "target", "class", "y"];

pub struct Choice {
    /// Every column's name; a table with no header has 1, 2, 3 and so on.
    pub names: Vec<String>,
    pub features: Vec<usize>,
    pub labels: Vec<usize>,
    /// Columns with no name, which must stay empty.
    pub unnamed: Vec<usize>,
    pub warnings: Vec<String>,
}

/// A name without the differences that a change of tool brings: case, spaces and underscores.
fn key(name: &str) -> String {
    key_letters(name).collect()
}

fn key_letters(name: &str) -> impl Iterator<Item = char> {
    name.chars()
        .filter(|&letter| !letter.is_whitespace() && letter != '_')
        .flat_map(char::to_lowercase)
}

pub fn remembered(request: Request<'_>) -> Option<&Columns> {
    request.needs.schema.as_ref()?.columns.as_ref()
}

/// Tells whether a cell is the name of a column that the request looks for.
pub fn is_known(request: Request) -> impl Fn(&str) -> bool {
    let given = request
        .options
        .label
        .iter()
        .flat_map(|label| label.split(',').chain([&**label]));
    let remembered = remembered(request)
        .into_iter()
        .flat_map(|columns| columns.labels.iter().chain(columns.features.first()));
    let keys: Vec<String> = given
        .chain(remembered.map(|name| &**name))
        .chain(LABEL_NAMES)
        .map(key)
        .collect();
    move |cell| keys.iter().any(|key| key_letters(cell).eq(key.chars()))
}

impl Choice {
    pub fn new(header: Option<Vec<String>>, width: usize, request: Request) -> Result<Self> {
        let has_header = header.is_some();
        let names =
            header.unwrap_or_else(|| (1..=width).map(|number| number.to_string()).collect());
        let mut choice = Self {
            names,
            features: vec![],
            labels: vec![],
            unnamed: vec![],
            warnings: vec![],
        };
        let ignore = &request.options.ignore;
        let ignored = ignore
            .iter()
            .map(|name| choice.require(name, "--ignore"))
            .collect::<Result<Vec<_>>>()?;
        let by_name = remembered(request).filter(|_| has_header);
        if let Some(columns) = by_name {
            choice.features = choice.find_all(&columns.features)?;
            ensure!(
                !ignored
                    .iter()
                    .any(|column| choice.features.contains(column)),
                "--ignore names a column that the model takes"
            );
        }
        choice.choose_labels(request, &ignored, has_header)?;
        if by_name.is_none() {
            choice.take_the_rest(&ignored);
        }
        ensure!(
            !choice.features.is_empty(),
            "it has no column besides its labels"
        );
        Ok(choice)
    }

    pub fn columns(&self) -> Columns {
        let names = |columns: &[usize]| {
            columns
                .iter()
                .map(|&column| self.names[column].clone())
                .collect()
        };
        Columns {
            features: names(&self.features),
            labels: names(&self.labels),
            encoding: None,
        }
    }

    /// The columns that are read.
    pub fn used(&self) -> impl Iterator<Item = usize> {
        self.features.iter().chain(&self.labels).copied()
    }

    /// A cell, as messages name it.
    pub fn place(&self, row: usize, column: usize) -> String {
        let name = match self.names.get(column).filter(|name| !name.is_empty()) {
            Some(name) => format!(" ({})", excerpt(name)),
            None => String::new(),
        };
        format!("row {row}, column {}{name}", column + 1)
    }

    /// The columns with just this name, or else those with one like it.
    fn find(&self, name: &str) -> Vec<usize> {
        let columns = || 0..self.names.len();
        let exact: Vec<_> = columns()
            .filter(|&column| self.names[column] == name)
            .collect();
        let wanted = key(name);
        if exact.is_empty() {
            columns()
                .filter(|&column| key(&self.names[column]) == wanted)
                .collect()
        } else {
            exact
        }
    }

    pub fn require(&self, name: &str, option: &str) -> Result<usize> {
        match self.find(name.trim())[..] {
            [column] => Ok(column),
            [] => bail!(
                "{option} names {name:?}, and the columns are {}",
                listed(&self.names)
            ),
            _ => bail!("several columns are called {name:?}: rename all but one"),
        }
    }

    /// The column of each name, in that order. A repeated name takes its columns in turn.
    fn find_all(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut unused = std::collections::HashMap::<_, Vec<_>>::new();
        for (column, name) in self.names.iter().enumerate() {
            unused.entry(key(name)).or_default().push(column);
        }
        let take = |name: &String| {
            let alike = unused
                .get_mut(&key(name))
                .filter(|columns| !columns.is_empty());
            let alike = alike.with_context(|| {
                format!(
                    "the model was trained with a column {name:?}, and the columns are {}",
                    listed(&self.names)
                )
            })?;
            let exact = alike.iter().position(|&column| self.names[column] == *name);
            Ok(alike.remove(exact.unwrap_or(0)))
        };
        names.iter().map(take).collect()
    }

    fn choose_labels(
        &mut self,
        request: Request,
        ignored: &[usize],
        has_header: bool,
    ) -> Result<()> {
        // New rows to predict for have no labels, whatever the command that trained on them said.
        let can_do_without = |label: &str| {
            !request.labelled && !self.features.is_empty() && self.find(label).is_empty()
        };
        if let Some(label) = request
            .options
            .label
            .as_ref()
            .filter(|label| !can_do_without(label))
        {
            let names = if self.find(label).is_empty() {
                label.split(',').collect()
            } else {
                vec![&**label]
            };
            self.labels = names
                .into_iter()
                .map(|name| self.require(name, "--label"))
                .collect::<Result<_>>()?;
            return Ok(());
        }
        if let Some(Ok(labels)) = remembered(request).map(|columns| self.find_all(&columns.labels))
        {
            self.labels = labels;
            return Ok(());
        }
        let is_free = |column: &usize| !self.features.contains(column) && !ignored.contains(column);
        let found: Vec<&str> = LABEL_NAMES
            .into_iter()
            .filter(|name| self.find(name).iter().any(is_free))
            .collect();
        match found[..] {
            [] if !request.labelled => {}
            [] if has_header => bail!(
                "no column is called label, target, class or y: choose the labels with --label. The columns are {}",
                listed(&self.names)
            ),
            [] => bail!(
                "it has no header: give --label the number of the labels' column, 1 to {}",
                self.names.len()
            ),
            [name, ref others @ ..] => {
                self.labels = vec![self.require(name, "--label")?];
                if !others.is_empty() {
                    let others = listed(others);
                    self.warnings.push(format!("column {name} is taken as the labels and {others} as input; choose with --label"));
                }
            }
        }
        Ok(())
    }

    fn take_the_rest(&mut self, ignored: &[usize]) {
        for (column, name) in self.names.iter().enumerate() {
            match (column, name.as_str()) {
                _ if self.labels.contains(&column) || ignored.contains(&column) => {}
                // This is how pandas and R save their row numbers.
                (0, "" | "Unnamed: 0") | (_, "__index_level_0__") => {}
                (_, "") => self.unnamed.push(column),
                _ => self.features.push(column),
            }
        }
    }
}
