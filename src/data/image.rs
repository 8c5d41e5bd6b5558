//! From an image file to a sample: decode, convert to the model's channels, stretch, scale to 0..1.
//!
//! The order and the rounding are those of Pillow's `convert` and `resize`. EXIF orientation is
//! ignored, as torchvision's `ImageFolder` ignores it.

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use ::image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use bytemuck::Pod;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U16};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::augment::Window;
use super::budget::{MAX_DEFLATE_RATIO, size};
use super::input::{Format, InputFile, unreadable};
use super::paths::Paths;
use crate::error::ensure;
use crate::tensor::Shape;
use crate::{Error, Result};

/// The most pixels in one image, 16,384 squared: more than any camera gives.
const MAX_PIXELS: u64 = 1 << 28;

/// A progressive JPEG's decoder keeps two bytes for each byte of the image, beside the image.
const DECODING_COPIES: u64 = 3;

/// Past this many images, to open each would delay the start by minutes on a cold disk.
const MAX_PROBED: usize = 50_000;

/// A model's input that images can be converted to.
#[derive(Clone, Copy)]
pub(super) struct ImageShape {
    channels: usize,
    height: u32,
    width: u32,
}

impl ImageShape {
    pub fn new(input: Shape) -> Result<Self> {
        let Shape::Image { channels, height, width } = input else {
            return Err(Error::input(format!(
                "these are images, and the model's input is {input}; set input = \
                 [1, height, width] or [3, height, width], and start with a flatten layer"
            )));
        };
        let cure = match width {
            1 | 3 => {
                format!("the channels come first, so set input = [{width}, {channels}, {height}]")
            }
            _ => format!("set input = [1, {height}, {width}] or [3, {height}, {width}]"),
        };
        ensure!(
            channels == 1 || channels == 3,
            "images are read as grey or RGB, and the model's input {input} has {channels} \
             channels; {cure}"
        );
        ensure!(
            (height * width) as u64 <= MAX_PIXELS,
            "the model's input {input} is past the limit of 2^28 pixels; make it smaller"
        );
        Ok(Self { channels, height: height as u32, width: width as u32 })
    }
}

/// Finds empty and truncated images before training, as far as that is cheap.
pub(super) fn check_all(paths: &Paths, memory: u64) -> Result<()> {
    for path in (0..paths.len()).map(|index| paths.get(index)) {
        let path = path.as_path();
        let check = || {
            let metadata = std::fs::metadata(path).map_err(unreadable)?;
            ensure!(metadata.is_file(), "this is not a regular file; remove it");
            ensure!(metadata.len() > 0, "the image is empty; replace or remove it");
            // Some writers add bytes after the end, so only decoding can convict a file.
            if paths.len() <= MAX_PROBED && !ends_as_usual(&InputFile::open(path)?)? {
                decode(path, memory)?;
            }
            Ok(())
        };
        check().map_err(|error| error.at(path.display()))?;
    }
    Ok(())
}

fn ends_as_usual(file: &InputFile) -> Result<bool> {
    let (mut head, mut tail) = ([0; 8], [0; 8]);
    if file.len < 16 {
        return Ok(false);
    }
    file.read_at(0, &mut head)?;
    file.read_at(file.len - 8, &mut tail)?;
    let length = |bytes| u64::from(u32::from_le_bytes(bytes));
    Ok(match head {
        [0x89, b'P', b'N', b'G', ..] => tail.starts_with(b"IEND"),
        [0xff, 0xd8, ..] => tail.ends_with(&[0xff, 0xd9]),
        [b'B', b'M', a, b, c, d, ..] => length([a, b, c, d]) == file.len,
        [b'R', b'I', b'F', b'F', a, b, c, d] => length([a, b, c, d]) + 8 == file.len,
        _ => false,
    })
}

#[derive(Default)]
pub(super) struct Decoder {
    resizer: Resizer,
}

impl Decoder {
    /// Fills `out` in C, H, W order, using about `memory` bytes at most. `window` gives the part to
    /// take of an image of some height and width.
    pub fn read(
        &mut self,
        path: &Path,
        shape: ImageShape,
        memory: u64,
        window: impl Fn(usize, usize) -> Window,
        out: &mut [f32],
    ) -> Result<()> {
        let mut read = || {
            let image = decode(path, memory)?;
            let color = image.color();
            let window = window(image.height() as usize, image.width() as usize);
            if color.bytes_per_pixel() == color.channel_count() {
                self.convert::<u8>(&image, window, shape, out)
            } else {
                self.convert::<u16>(&image, window, shape, out)
            }
        };
        read().map_err(|error| error.at(path.display()))
    }

    fn convert<L: Level>(
        &mut self,
        image: &DynamicImage,
        window: Window,
        shape: ImageShape,
        out: &mut [f32],
    ) -> Result<()> {
        let color = image.color();
        let levels: &[L] = bytemuck::cast_slice(image.as_bytes());
        let step = usize::from(color.channel_count());
        let rows = levels.chunks_exact(step * image.width() as usize);
        let rows = rows.skip(window.top).take(window.height);
        let rows =
            rows.map(|row| row[step * window.left..][..step * window.width].chunks_exact(step));
        let size = (window.width as u32, window.height as u32);
        let area = out.len() / shape.channels;
        let mut plane = Vec::with_capacity(window.height * window.width);
        for channel in 0..shape.channels {
            if channel > 0 && !color.has_color() {
                out.copy_within(..area, channel * area);
                continue;
            }
            plane.clear();
            for pixels in rows.clone() {
                if shape.channels == 1 && color.has_color() {
                    plane.extend(pixels.map(grey));
                } else {
                    plane.extend(pixels.map(|pixel| pixel[channel]));
                }
            }
            if size != (shape.width, shape.height) {
                plane = self.stretch(&plane, size, shape)?;
            }
            for (value, &level) in out[channel * area..].iter_mut().zip(&plane) {
                *value = level.into() as f32 / L::WHITE;
            }
        }
        Ok(())
    }

    fn stretch<L: Level>(
        &mut self,
        plane: &[L],
        (width, height): (u32, u32),
        to: ImageShape,
    ) -> Result<Vec<L>> {
        let mut stretched = vec![L::zeroed(); to.width as usize * to.height as usize];
        let source = bytemuck::cast_slice(plane);
        let source = TypedImageRef::<L::Pixel>::from_buffer(width, height, source);
        let target = bytemuck::cast_slice_mut(&mut stretched);
        let mut target = TypedImage::from_buffer(to.width, to.height, target).map_err(broken)?;
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
        self.resizer
            .resize_typed(&source.map_err(broken)?, &mut target, &options)
            .map_err(broken)?;
        Ok(stretched)
    }
}

/// The brightness of one channel of one pixel.
trait Level: Pod + Into<u32> {
    type Pixel: PixelTrait;
    const WHITE: f32;
    fn narrow(level: u32) -> Self;
}

impl Level for u8 {
    type Pixel = U8;
    const WHITE: f32 = 255.0;
    fn narrow(level: u32) -> Self {
        level as Self
    }
}

impl Level for u16 {
    type Pixel = U16;
    const WHITE: f32 = 65535.0;
    fn narrow(level: u32) -> Self {
        level as Self
    }
}

/// BT.601's 0.299, 0.587 and 0.114, in 65,536ths, rounded to the nearest level.
fn grey<L: Level>(pixel: &[L]) -> L {
    let [red, green, blue]: [u32; 3] = [pixel[0], pixel[1], pixel[2]].map(Into::into);
    L::narrow((19_595 * red + 38_470 * green + 7_471 * blue + (1 << 15)) >> 16)
}

fn broken(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    Error::input(format!(
        "the image is truncated or damaged ({}); replace or remove it",
        cause.trim()
    ))
}

/// Turns a decoder's panic into an error.
pub(super) fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(broken("its decoder panicked")))
}

/// The format is told from the bytes, since names often lie about it.
fn decode(path: &Path, memory: u64) -> Result<DynamicImage> {
    let file = InputFile::open(path)?;
    let format = match ::image::guess_format(&file.head(16)?) {
        Ok(
            format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::Bmp | ImageFormat::WebP),
        ) => format,
        Ok(other) => {
            let name = other.extensions_str().first().unwrap_or(&"unknown").to_uppercase();
            let cure = "convert it to PNG, JPEG, BMP or WebP";
            return Err(Error::input(format!("this is a {name} image, which is not read; {cure}")));
        }
        Err(_) => {
            return Err(match file.format()? {
                Format::LfsPointer => Format::LfsPointer.not_data(path),
                _ => broken("it is not PNG, JPEG, BMP or WebP"),
            });
        }
    };
    check_memory(file.len, memory)?;
    let bytes = file.head(usize::MAX)?;
    if format == ImageFormat::Jpeg && !jpeg_is_whole(&bytes) {
        return Err(broken("it has no end marker"));
    }
    guarded(|| {
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        let mut limits = Limits::default();
        limits.max_alloc = Some(memory);
        reader.limits(limits);
        let decoder = reader.into_decoder().map_err(broken)?;
        let (width, height) = decoder.dimensions();
        let pixels = u64::from(width) * u64::from(height);
        // Nothing packs tighter than deflated one-bit pixels, but for a blank lossless WebP.
        let most = file.len.saturating_mul(8 * MAX_DEFLATE_RATIO);
        if pixels == 0 || pixels > most && format != ImageFormat::WebP {
            return Err(broken(format!("it claims {width}×{height} pixels in {} bytes", file.len)));
        }
        ensure!(
            pixels <= MAX_PIXELS,
            "{width}×{height} is past the limit of 2^28 pixels; shrink it"
        );
        check_memory(file.len + DECODING_COPIES * decoder.total_bytes(), memory)?;
        DynamicImage::from_decoder(decoder).map_err(broken)
    })
}

fn check_memory(needed: u64, memory: u64) -> Result<()> {
    ensure!(
        needed <= memory,
        "decoding the image takes {} of memory, and only {} is left for data; shrink it",
        size(needed),
        size(memory)
    );
    Ok(())
}

/// Whether the end marker follows the picture. The decoder would paint a missing part grey.
fn jpeg_is_whole(bytes: &[u8]) -> bool {
    let mut rest = bytes;
    while let Some(start) = rest.iter().position(|&byte| byte == 0xff) {
        rest = &rest[start + 1..];
        match *rest {
            [0xd9, ..] => return true,
            // An escaped byte, padding, or a marker with no length.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => {}
            // A segment is skipped whole: it may hold a thumbnail, with an end marker of its own.
            [_, high, low, ..] => {
                let length = usize::from(u16::from_be_bytes([high, low]));
                rest = rest.get(1 + length..).unwrap_or_default();
            }
            _ => {}
        }
    }
    false
}
