//! A tree of image files with a folder for each class. Images are decoded when they are asked for.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::decode::{self, Picture};
use crate::data::bytes::{Bytes, Spool};
use crate::data::formats::extension;
use crate::data::raw::{RawInput, RawSplit, Request, Spellings, TextLabels};
use crate::data::source::{Listing, file_name, refuse_label_option};

/// A fingerprint reads this many files whole, and takes the names and sizes of all.
const FINGERPRINT_FILES: usize = 256;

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
        ..RawSplit::new(root.display(), vec![list.finish(root)?], labels)
    })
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
    Ok(RawSplit::new(
        path.display(),
        vec![list.finish(folder)?],
        None,
    ))
}

#[derive(Default)]
struct FileList {
    names: Spool,
    ends: Spool,
    end: u64,
    count: usize,
    /// The first name that is not UTF-8.
    not_utf8: Option<OsString>,
}

impl FileList {
    fn push(&mut self, name: &Path) -> Result<()> {
        if self.not_utf8.is_none() && name.to_str().is_none() {
            self.not_utf8 = Some(name.into());
        }
        let name = name.as_os_str().as_bytes();
        self.end += name.len() as u64;
        self.count += 1;
        self.names.push(name)?;
        self.ends.push(&self.end.to_le_bytes())
    }

    fn finish(self, root: &Path) -> Result<RawInput> {
        let (names, ends) = (self.names.finish()?, self.ends.finish()?);
        Ok(RawInput::Files(Arc::new(ImageFiles {
            root: root.into(),
            names,
            ends,
        })))
    }
}

pub struct ImageFiles {
    root: PathBuf,
    /// Every path within `root`, end to end.
    names: Bytes,
    /// Where each path ends in `names`.
    ends: Bytes,
}

impl ImageFiles {
    pub fn len(&self) -> usize {
        self.ends.len() / 8
    }

    pub fn name(&self, row: usize) -> &Path {
        let end = |row: usize| u64::from_le_bytes(self.ends.as_chunks().0[row]) as usize;
        OsStr::from_bytes(&self.names[row.checked_sub(1).map_or(0, end)..end(row)]).as_ref()
    }

    pub fn path(&self, row: usize) -> PathBuf {
        self.root.join(self.name(row))
    }

    pub fn decode(&self, row: usize) -> Result<Picture> {
        Bytes::read_file(&self.path(row), |file| decode::picture(file))
    }

    fn header(&self, row: usize) -> Result<decode::Header> {
        Bytes::read_file(&self.path(row), |file| decode::header(file))
    }

    /// The height and width that all the images have.
    pub fn common_size(&self) -> Result<[usize; 2]> {
        let size @ [height, width] = self.header(0)?.size;
        for row in 1..self.len() {
            let other @ [other_height, other_width] = self.header(row)?.size;
            ensure!(
                other == size,
                "{} is {height}×{width} and {} is {other_height}×{other_width}: choose one size with --resize",
                self.name(0).display(),
                self.name(row).display()
            );
        }
        Ok(size)
    }

    /// One channel if every image is grey, else three.
    pub fn channels(&self) -> Result<usize> {
        for row in 0..self.len() {
            if !self.header(row)?.grey {
                return Ok(3);
            }
        }
        Ok(1)
    }

    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        sum.update(&self.names);
        // A file that cannot be read is reported when it is decoded.
        for row in 0..self.len() {
            sum.update(
                &self
                    .path(row)
                    .metadata()
                    .map_or(0, |file| file.len())
                    .to_le_bytes(),
            );
        }
        for row in (0..self.len()).step_by(self.len().div_ceil(FINGERPRINT_FILES)) {
            let content = Bytes::read_file(&self.path(row), |file| Ok(crc32fast::hash(file)));
            sum.update(&content.unwrap_or(0).to_le_bytes());
        }
        sum.finalize()
    }
}
