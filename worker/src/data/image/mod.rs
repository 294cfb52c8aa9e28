//! Folders of PNG and JPEG files, and the resizing of images from any source.

mod decode;
mod folder;
mod transform;

pub use folder::{ImageFiles, any_holds_images, names_image, read_folder, read_one};
pub use transform::Transform;
