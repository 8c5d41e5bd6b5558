//! Files of each format, made without the code under test.

use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use flate2::write::{GzEncoder, ZlibEncoder};
use image::{DynamicImage, GrayImage, ImageFormat, Luma, RgbImage};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::random::Random;

/// A temporary folder.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub fn names(&self) -> Vec<String> {
        let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
        let mut names: Vec<_> = fs::read_dir(self.path()).unwrap().flatten().map(name).collect();
        names.sort();
        names
    }

    /// A stored npz file of f32 arrays, whose `x` counts up from 0.
    pub fn dataset(&self, x_shape: &[usize], y_shape: &[usize], y: &[f32]) -> PathBuf {
        let x = npy("<f4", false, x_shape, &floats(&counting(x_shape.iter().product())));
        let y = npy("<f4", false, y_shape, &floats(y));
        self.put("data.npz", zip(&[("x.npy", &x), ("y.npy", &y)], stored()))
    }
}

pub fn counting(len: usize) -> Vec<f32> {
    (0..len).map(|value| value as f32).collect()
}

pub fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn npy(descr: &str, fortran: bool, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let dims: String = shape.iter().map(|dim| format!("{dim}, ")).collect();
    let order = if fortran { "True" } else { "False" };
    let text = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({dims}), }}\n");
    [b"\x93NUMPY\x01\x00", &(text.len() as u16).to_le_bytes()[..], text.as_bytes(), data].concat()
}

pub fn stored() -> SimpleFileOptions {
    SimpleFileOptions::default().compression_method(CompressionMethod::Stored)
}

pub fn deflated() -> SimpleFileOptions {
    SimpleFileOptions::default().compression_method(CompressionMethod::Deflated)
}

pub fn zip(members: &[(&str, &[u8])], options: SimpleFileOptions) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        writer.start_file(*name, options).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

pub fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let dims: Vec<_> = shape.iter().flat_map(|dim| dim.to_be_bytes()).collect();
    [&[0, 0, 8, shape.len() as u8], &dims[..], data].concat()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn safetensors(tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Vec<u8> {
    let views = tensors.iter().map(|&(name, dtype, shape, data)| {
        (name, TensorView::new(dtype, shape.to_vec(), data).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// A safetensors file with any header.
pub fn raw_safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

pub fn encode(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// A PNG of one grey level.
pub fn png(level: u8) -> Vec<u8> {
    encode(GrayImage::from_pixel(2, 2, Luma([level])), ImageFormat::Png)
}

/// A PNG of one row of indices into `palette`, which the image crate cannot write.
pub fn palette_png(palette: &[u8], row: &[u8]) -> Vec<u8> {
    let chunk = |kind: &[u8], data: &[u8]| {
        let mut crc = flate2::Crc::new();
        crc.update(&[kind, data].concat());
        [&(data.len() as u32).to_be_bytes(), kind, data, &crc.sum().to_be_bytes()].concat()
    };
    let header = [&(row.len() as u32).to_be_bytes()[..], &[0, 0, 0, 1, 8, 3, 0, 0, 0]].concat();
    let mut pixels = ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    pixels.write_all(&[&[0], row].concat()).unwrap();
    let chunks = [
        chunk(b"IHDR", &header),
        chunk(b"PLTE", palette),
        chunk(b"IDAT", &pixels.finish().unwrap()),
        chunk(b"IEND", &[]),
    ];
    [&b"\x89PNG\r\n\x1a\n"[..], &chunks.concat()].concat()
}

pub fn noise(width: u32, height: u32) -> RgbImage {
    let random = Random::new(1, "pixels");
    let levels = (0..3 * width * height).map(|index| random.bits(index.into()) as u8);
    RgbImage::from_vec(width, height, levels.collect()).unwrap()
}

pub const IMAGE_FORMATS: [ImageFormat; 4] =
    [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Bmp, ImageFormat::WebP];

/// CIFAR-10's pixels for some images, which differ in every channel, row and image.
pub fn cifar_pixels(first: usize, images: usize) -> Vec<u8> {
    let random = Random::new(2, "pixels");
    (3072 * first..3072 * (first + images)).map(|index| random.bits(index as u64) as u8).collect()
}

pub fn cifar_binary(pixels: &[u8], labels: &[u8]) -> Vec<u8> {
    let records = labels.iter().zip(pixels.chunks(3072));
    records.flat_map(|(&label, image)| [&[label], image].concat()).collect()
}

/// A batch as Python 2's `cPickle` writes it.
pub fn cifar_pickle(pixels: &[u8], labels: &[u8]) -> Vec<u8> {
    let items: Vec<u8> = labels.iter().flat_map(|&label| [b'K', label]).collect();
    let parts: [&[u8]; 8] = [
        b"\x80\x02}q\x01(U\x06labelsq\x02]q\x03(",
        &items,
        b"eU\x04dataq\x04cnumpy.core.multiarray\n_reconstruct\nq\x05cnumpy\nndarray\nq\x06K\x00\
          \x85U\x01b\x87Rq\x07(K\x01K",
        &[(pixels.len() / 3072) as u8],
        b"M\x00\x0c\x86cnumpy\ndtype\nq\x08U\x02u1K\x00K\x01\x87Rq\x09(K\x03U\x01|NNNJ\xff\xff\xff\
          \xffJ\xff\xff\xff\xffK\x00tb\x89T",
        &(pixels.len() as u32).to_le_bytes(),
        pixels,
        b"tbu.",
    ];
    parts.concat()
}

pub fn cifar_meta(names: &[&str]) -> Vec<u8> {
    let items = names.iter().flat_map(|name| [&[b'U', name.len() as u8], name.as_bytes()].concat());
    [b"\x80\x02}q\x01U\x0blabel_namesq\x02]q\x03(", &items.collect::<Vec<_>>()[..], b"es."].concat()
}
