//! PNG and JPEG files, and the resizing of images from any source.

mod decode;
mod files;
mod filter;
mod transform;

pub use files::{FileList, ImageFiles};
pub use transform::Transform;
