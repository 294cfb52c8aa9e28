//! No two top-level modules of a crate import each other, directly or round a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// What each top-level module imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// Stands for the items that a crate's root file defines. That file depends on every module.
const ROOT: &str = "the crate's root";

fn tokens(text: &str) -> Vec<TokenTree> {
    Vec::from_iter(text.parse::<TokenStream>().expect("Rust source"))
}

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

/// The names that a path or a `{…}` of paths starts with.
fn first_names(token: &TokenTree) -> Vec<String> {
    let TokenTree::Group(group) = token else {
        return vec![token.to_string()];
    };
    let inner = Vec::from_iter(group.stream());
    let paths = inner.split(|token| is(Some(token), ","));
    paths
        .flat_map(|path| path.first())
        .flat_map(first_names)
        .collect()
}

/// The names in the crate's root that code at `depth` modules below it mentions.
fn root_names(tokens: &[TokenTree], depth: usize, found: &mut BTreeSet<String>) {
    for (at, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_module = at >= 2 && is(tokens.get(at - 2), "mod");
            root_names(
                &Vec::from_iter(group.stream()),
                depth + usize::from(is_module),
                found,
            );
        }
        // Each step of a path is a name and two colons.
        let steps = |name, count: usize| {
            (0..count).all(|step| {
                is(tokens.get(at + 3 * step), name) && is(tokens.get(at + 3 * step + 1), ":")
            })
        };
        for (name, count) in [("crate", 1), ("super", depth)] {
            if steps(name, count) {
                found.extend(tokens.get(at + 3 * count).into_iter().flat_map(first_names));
            }
        }
    }
}

fn visit(path: &Path, depth: usize, found: &mut BTreeSet<String>) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            let entry = entry.unwrap().path();
            visit(
                &entry,
                depth + usize::from(!entry.ends_with("mod.rs")),
                found,
            );
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        root_names(&tokens(&fs::read_to_string(path).unwrap()), depth, found);
    }
}

/// For each name that the root file imports, the module or crate that it comes from.
fn origins(root: &str) -> BTreeMap<String, String> {
    let (tokens, mut origins) = (tokens(root), BTreeMap::new());
    for statement in tokens.split(|token| is(Some(token), ";")) {
        let Some(start) = statement.iter().position(|token| is(Some(token), "use")) else {
            continue;
        };
        let text = TokenStream::from_iter(statement[start + 1..].to_vec()).to_string();
        let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let words = Vec::from_iter(words.filter(|word| !["", "crate", "self"].contains(word)));
        origins.extend(
            words
                .iter()
                .map(|word| (word.to_string(), words[0].to_string())),
        );
    }
    origins
}

fn imports(source: &Path) -> Imports {
    let mut mentions = Imports::new();
    for entry in fs::read_dir(source).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_string_lossy().into_owned();
        if module != "lib" {
            visit(&path, 1, mentions.entry(module).or_default());
        }
    }
    let origins = origins(&fs::read_to_string(source.join("lib.rs")).unwrap());
    let home = |name: &String| match origins.get(name) {
        _ if mentions.contains_key(name) => name.clone(),
        Some(origin) => origin.clone(),
        None => ROOT.into(),
    };
    let resolved = mentions.iter().map(|(module, names)| {
        (
            module.clone(),
            names
                .iter()
                .map(home)
                .filter(|other| other != module)
                .collect(),
        )
    });
    resolved
        .chain([(ROOT.into(), mentions.keys().cloned().collect())])
        .collect()
}

/// The imports that are left once every module that is on no circle is taken away.
fn circles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports.retain(|module, others| {
            others.retain(|other| before.contains_key(other));
            !others.is_empty() && before.values().any(|theirs| theirs.contains(module))
        });
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn no_modules_import_each_other() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    // The lower layers of the runtime and the worker are crates within their folders.
    let folders = ["", "runtime", "worker"].map(|parent| fs::read_dir(root.join(parent)).unwrap());
    let sources = folders
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path().join("src"));
    let sources = Vec::from_iter(sources.filter(|source| source.join("lib.rs").exists()));
    assert!(sources.len() >= 10, "{sources:?}");
    let found = sources
        .iter()
        .map(|source| (source, circles(imports(source))));
    let found = Vec::from_iter(found.filter(|(_, circles)| !circles.is_empty()));
    assert!(
        found.is_empty(),
        "modules that import each other: {found:#?}"
    );
}

#[test]
fn a_circle_is_found_however_its_imports_are_written() {
    let circle = |third: &str| {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("b")).unwrap();
        for (file, text) in [
            (
                "lib.rs",
                "mod a; mod b; mod c; pub use a::{First, Second}; const LIMIT: u8 = 1;",
            ),
            ("a.rs", "use crate::{b::Thing, c};"),
            (
                "b/mod.rs",
                "mod inner; // crate::a\nconst TEXT: &str = \"crate::a\";",
            ),
            ("b/inner.rs", third),
            ("c.rs", "mod tests { use super::*; }"),
        ] {
            fs::write(folder.path().join(file), text).unwrap();
        }
        !circles(imports(folder.path())).is_empty()
    };
    for closing in [
        "use crate::Second;",
        "use super::super::a;",
        "fn f() { crate::a::g(crate::LIMIT) }",
        "use crate::LIMIT;",
    ] {
        assert!(circle(closing), "{closing}");
    }
    assert!(!circle("use super::TEXT; use crate::c;"));
}
