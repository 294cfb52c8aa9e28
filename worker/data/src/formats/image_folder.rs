//! A tree of image files with a folder for each class.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::image::FileList;
use crate::listing::{Listing, extension, file_name};
use crate::raw::{RawInput, RawSplit, Request, Spellings, TextLabels, refuse_label_option};

pub fn names_image(path: &Path) -> bool {
    ["png", "jpg", "jpeg", "jpe", "jfif"].contains(&&*extension(path))
}

fn names_unread_image(path: &Path) -> bool {
    [
        "bmp", "gif", "webp", "tif", "tiff", "heic", "avif", "ppm", "pgm",
    ]
    .contains(&&*extension(path))
}

/// Whether there is an image anywhere under these folders.
pub fn any_holds_images(folders: &[PathBuf]) -> Result<bool> {
    for folder in folders {
        if !walk(folder, &mut Vec::new(), &mut |file| Ok(!names_image(file)))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Visits the files of a tree in order, for as long as `visit` returns true.
fn walk(
    folder: &Path,
    above: &mut Vec<PathBuf>,
    visit: &mut dyn FnMut(&Path) -> Result<bool>,
) -> Result<bool> {
    let real = folder
        .canonicalize()
        .with_context(|| format!("cannot read {}", folder.display()))?;
    // A link back to a folder above would be followed for ever.
    if above.contains(&real) {
        return Ok(true);
    }
    let Listing { files, folders } = Listing::of(folder)?;
    for file in files {
        if !visit(&file)? {
            return Ok(false);
        }
    }
    above.push(real);
    for folder in folders {
        if !walk(&folder, above, visit)? {
            return Ok(false);
        }
    }
    above.pop();
    Ok(true)
}

pub fn read_folder(root: &Path, request: Request) -> Result<RawSplit> {
    refuse_label_option(request, "image folders")?;
    let Listing {
        files: loose,
        mut folders,
    } = Listing::of(root)?;
    folders.sort_by_key(|folder| file_name(folder).parse::<i64>().ok());
    let (mut list, mut labels, mut unread) =
        (FileList::default(), TextLabels::default(), Vec::new());
    let mut class_folders = Vec::new();
    for folder in &folders {
        let (class, earlier) = (file_name(folder), list.count);
        walk(folder, &mut vec![root.canonicalize()?], &mut |file| {
            if names_image(file) {
                list.push(file.strip_prefix(root)?)?;
                labels.push(&class)?;
            } else if names_unread_image(file) {
                unread.push(file.to_owned());
            }
            Ok(true)
        })?;
        class_folders.extend((list.count > earlier).then_some(folder));
    }
    let in_classes = list.count;
    let (loose, others): (Vec<_>, Vec<_>) = loose.into_iter().partition(|file| names_image(file));
    let mut warnings = Vec::new();
    if request.labelled {
        ensure!(
            in_classes > 0,
            "{} has no labels: put each class's images in a folder of its own",
            root.display()
        );
        warnings.extend(left_out(&loose, "in no class folder"));
    } else {
        loose
            .iter()
            .try_for_each(|file| list.push(file.strip_prefix(root)?))?;
        unread.extend(others.into_iter().filter(|file| names_unread_image(file)));
    }
    warnings.extend(left_out(&unread, "neither PNG nor JPEG"));
    // With labels, only the names of classes are shown. Without, so is the name of each file.
    let (shown_in_part, labels_are_sound) = match keep_apart(&class_folders) {
        checked if request.labelled => {
            checked?;
            let mut names = class_folders.iter().filter_map(|folder| folder.file_name());
            (names.find(|name| name.to_str().is_none()), true)
        }
        checked => (list.not_utf8.as_deref(), checked.is_ok()),
    };
    warnings.extend(shown_in_part.map(|name| {
        format!("names such as {name:?} are not UTF-8, so results show \u{fffd} for some of their letters: rename them")
    }));
    let labels = (labels_are_sound && in_classes == list.count)
        .then(|| labels.finish(root.display()))
        .transpose()?;
    Ok(RawSplit {
        warnings,
        ..RawSplit::new(root.display(), inputs(list, root)?, labels)
    })
}

fn inputs(list: FileList, root: &Path) -> Result<Vec<RawInput>> {
    Ok(vec![RawInput::Files(Arc::new(list.finish(root)?))])
}

fn keep_apart(class_folders: &[&PathBuf]) -> Result<()> {
    let mut spellings = Spellings::default();
    class_folders.iter().try_for_each(|folder| {
        spellings
            .check(&file_name(folder), folder.as_os_str().as_bytes())
            .with_context(|| format!("cannot read {folder:?}"))
    })
}

fn left_out(files: &[PathBuf], reason: &str) -> Option<String> {
    let (count, first) = (files.len(), files.first()?.display());
    Some(format!(
        "left out {count} image(s) that are {reason}, such as {first}"
    ))
}

pub fn read_one(path: &Path, request: Request) -> Result<RawSplit> {
    refuse_label_option(request, "images")?;
    let (Some(folder), Some(name), false) = (path.parent(), path.file_name(), request.labelled)
    else {
        bail!(
            "{} is one image with no label: give a folder with a folder for each class",
            path.display()
        );
    };
    let mut list = FileList::default();
    list.push(name.as_ref())?;
    Ok(RawSplit::new(path.display(), inputs(list, folder)?, None))
}
