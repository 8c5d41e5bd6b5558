use std::fs;
use std::os::unix::fs::symlink;

use ::image::{
    GrayAlphaImage, GrayImage, ImageBuffer, ImageFormat, Luma, Rgb, RgbImage, RgbaImage,
};

use super::fixtures::*;
use super::*;

fn pixels(bytes: &[u8], input: Shape) -> Result<Vec<f32>> {
    let folder = Folder::new();
    Ok(load(&open_prediction(&folder.put("picture.png", bytes), input, 64 << 20)?)?.x)
}

fn levels(values: &[f32]) -> Vec<u8> {
    values.iter().map(|value| (value * 255.0).round() as u8).collect()
}

fn classifier(outputs: usize) -> Task {
    task(image(1, 1, 1), outputs, Loss::CrossEntropy)
}

/// Each image's grey level and class.
fn contents(dataset: &Dataset) -> Vec<(u8, u32)> {
    let batch = load(dataset).unwrap();
    levels(&batch.x).into_iter().zip(batch.classes).collect()
}

#[test]
fn lossless_formats_give_their_pixels_in_planes_whatever_their_name() {
    let picture = noise(5, 3);
    let plane = |channel| picture.pixels().map(move |pixel| f32::from(pixel[channel]) / 255.0);
    let expected: Vec<_> = (0..3).flat_map(plane).collect();
    for format in [ImageFormat::Png, ImageFormat::Bmp, ImageFormat::WebP] {
        assert_eq!(pixels(&encode(picture.clone(), format), image(3, 3, 5)).unwrap(), expected);
    }
}

#[test]
fn channels_and_depths_are_converted() {
    let read = |bytes: Vec<u8>, channels, width| pixels(&bytes, image(channels, 1, width)).unwrap();
    let primaries = RgbImage::from_vec(3, 1, vec![255, 0, 0, 0, 255, 0, 0, 0, 255]).unwrap();
    assert_eq!(levels(&read(encode(primaries, ImageFormat::Png), 1, 3)), [76, 150, 29]);
    let indexed = palette_png(&[1, 2, 3, 4, 5, 6], &[1, 0]);
    assert_eq!(levels(&read(indexed, 3, 2)), [4, 1, 5, 2, 6, 3]);
    let clear = RgbaImage::from_vec(2, 1, vec![10, 20, 30, 0, 10, 20, 30, 255]).unwrap();
    assert_eq!(levels(&read(encode(clear, ImageFormat::Png), 3, 1)), [10, 20, 30]);
    let grey = GrayAlphaImage::from_vec(1, 1, vec![51, 7]).unwrap();
    assert_eq!(read(encode(grey, ImageFormat::Png), 3, 1), [0.2; 3]);
    let deep = ImageBuffer::from_pixel(4, 4, Luma([1000_u16]));
    assert_eq!(read(encode(deep, ImageFormat::Png), 1, 1), [1000.0 / 65535.0]);
    let white = ImageBuffer::from_pixel(1, 1, Rgb([u16::MAX; 3]));
    assert_eq!(read(encode(white, ImageFormat::Png), 1, 1), [1.0]);
}

/// The weights of a triangle filter that widens as the image shrinks.
fn triangle(index: usize, from: u32, to: usize) -> Vec<f64> {
    let scale = f64::from(from) / to as f64;
    let distance = |source| (f64::from(source) + 0.5 - (index as f64 + 0.5) * scale).abs();
    let weights: Vec<_> =
        (0..from).map(|i| (1.0 - distance(i) / scale.max(1.0)).max(0.0)).collect();
    weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect()
}

#[test]
fn stretching_matches_an_antialiased_bilinear_filter() {
    let picture = noise(23, 17);
    let bytes = encode(picture.clone(), ImageFormat::Png);
    for (height, width) in [(4, 5), (40, 31), (17, 6), (30, 1)] {
        for (index, value) in pixels(&bytes, image(3, height, width)).unwrap().iter().enumerate() {
            let down = triangle(index / width % height, 17, height);
            let across = triangle(index % width, 23, width);
            let terms = picture.enumerate_pixels().map(|(x, y, pixel)| {
                across[x as usize] * down[y as usize] * f64::from(pixel[index / (height * width)])
            });
            // Each of the two passes rounds to a whole level.
            assert!((f64::from(*value) * 255.0 - terms.sum::<f64>()).abs() <= 1.0);
        }
    }
}

/// A JPEG with one more segment at its start.
fn with_segment(jpeg: &[u8], payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u16 + 2).to_be_bytes();
    [&jpeg[..2], &[0xff, 0xe1], &length, payload, &jpeg[2..]].concat()
}

#[test]
fn jpegs_ignore_orientation_and_trailers_but_not_truncation() {
    let ramp = GrayImage::from_fn(32, 32, |x, _| Luma([8 * x as u8]));
    let jpeg = encode(ramp.clone(), ImageFormat::Jpeg);
    let read = |bytes: &[u8]| pixels(bytes, image(1, 32, 32));
    let plain = read(&jpeg).unwrap();
    assert!(levels(&plain).iter().zip(ramp.iter()).all(|(&got, &level)| got.abs_diff(level) <= 3));

    let turned = b"Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    assert_eq!(read(&with_segment(&jpeg, turned)).unwrap(), plain);
    assert_eq!(read(&[&jpeg[..], b"a phone's own trailer"].concat()).unwrap(), plain);
    let with_thumbnail = with_segment(&jpeg, &jpeg);
    refused(read(&with_thumbnail[..with_thumbnail.len() - 20]), &["picture.png", "truncated"]);
}

#[test]
fn classes_and_files_are_in_bytewise_order_and_clutter_is_skipped() {
    let folder = Folder::new();
    for (name, level) in [
        ("a/z.JPG", 4),
        ("a/m/deep/1.png", 3),
        ("a/10.png", 1),
        ("a/9.png", 2),
        ("B/x.png", 0),
        ("a-b/x.png", 5),
    ] {
        folder.put(name, png(level));
    }
    for name in [
        ".DS_Store",
        "a/._x.png",
        "a/Thumbs.db",
        ".ipynb_checkpoints/x.png",
        "a/.ipynb_checkpoints/x.png",
        "__MACOSX/a/x.png",
        "labels.csv",
    ] {
        folder.put(name, b"clutter");
    }
    let dataset = open(folder.path(), &classifier(3)).unwrap();
    assert_eq!(dataset.class_names().unwrap(), ["B", "a", "a-b"]);
    assert_eq!(contents(&dataset), [(0, 0), (1, 1), (2, 1), (3, 1), (4, 1), (5, 2)]);
    assert_eq!(Path::new(&dataset.sample_name(0)), folder.join("B/x.png"));
    assert!(dataset.warnings().is_empty());
    let unlabelled = open_prediction(folder.path(), image(1, 1, 1), 1 << 20).unwrap();
    assert_eq!(levels(&load(&unlabelled).unwrap().x), [0, 1, 2, 3, 4, 5]);

    folder.put("a/moving.GIF", b"GIF89a");
    folder.put("stray.png", png(9));
    symlink("nowhere", folder.join("a/more")).unwrap();
    let warnings = open(folder.path(), &classifier(3)).unwrap().warnings().join("\n");
    assert!(["moving.GIF", "stray.png", "a/more"].iter().all(|name| warnings.contains(name)));
}

#[test]
fn links_are_followed_without_looping() {
    let folder = Folder::new();
    folder.put("data/a/1.png", png(1));
    folder.put("elsewhere/2.png", png(2));
    for (target, link) in [
        ("../elsewhere", "b"),
        ("1.png", "a/copy.png"),
        (".", "a/own"),
        ("..", "a/up"),
        ("../..", "a/top"),
        (".", "all"),
    ] {
        symlink(target, folder.join("data").join(link)).unwrap();
    }
    let dataset = open(&folder.join("data"), &classifier(2)).unwrap();
    assert_eq!(contents(&dataset), [(1, 0), (1, 0), (2, 1)]);
}

#[test]
fn a_split_evaluates_on_test_or_else_val_with_classes_matched_by_name() {
    let folder = Folder::new();
    folder.put("train/cat/1.png", png(1));
    folder.put("train/dog/1.png", png(2));
    let evaluation = |eval: Option<&Path>| {
        let (training, evaluation) = open_training(Some(folder.path()), eval, &classifier(2))?;
        assert_eq!(contents(&training), [(1, 0), (2, 1)]);
        Ok(evaluation.as_ref().map(contents))
    };
    assert_eq!(evaluation(None).unwrap(), None);
    folder.put("val/dog/1.png", png(3));
    assert_eq!(evaluation(None).unwrap().unwrap(), [(3, 1)]);
    folder.put("test/cat/1.png", png(4));
    assert_eq!(evaluation(None).unwrap().unwrap(), [(4, 0)]);
    assert_eq!(evaluation(Some(folder.path())).unwrap().unwrap(), [(4, 0)]);
    let unlabelled = open_prediction(folder.path(), image(1, 1, 1), 1 << 20).unwrap();
    assert_eq!(levels(&load(&unlabelled).unwrap().x), [4]);

    folder.put("test/fox/1.png", png(5));
    refused(evaluation(None), &["test/fox", "no such class", "\"cat\", \"dog\""]);
    assert_eq!(evaluation(Some(&folder.join("val"))).unwrap().unwrap(), [(3, 1)]);
}

#[test]
fn a_class_may_be_called_train_and_a_misnamed_split_earns_a_warning() {
    let folder = Folder::new();
    folder.put("vehicles/bus/1.png", png(1));
    folder.put("vehicles/train/1.png", png(2));
    let dataset = open(&folder.join("vehicles"), &task(image(1, 1, 1), 1, Loss::Bce)).unwrap();
    assert_eq!((load(&dataset).unwrap().values, dataset.warnings().len()), (vec![0.0, 1.0], 0));
    folder.put("pets/train/cat/1.png", png(1));
    folder.put("pets/valid/cat/1.png", png(1));
    assert!(open(&folder.join("pets"), &classifier(2)).unwrap().warnings()[0].contains("split"));
}

#[test]
fn folders_that_do_not_fit_are_refused() {
    let folder = Folder::new();
    let open = |task: Task| open(folder.path(), &task);
    refused(open(classifier(2)), &["no PNG"]);
    folder.put("1.png", png(0));
    refused(open(classifier(2)), &["one subfolder for each class"]);
    assert_eq!(open_prediction(folder.path(), image(3, 2, 2), 1 << 20).unwrap().len(), 1);
    for name in ["a/1.png", "b/1.png", "c/1.png"] {
        folder.put(name, png(0));
    }
    refused(open(classifier(2)), &["3 class folders", "layer \"7\" to 3"]);
    refused(open(task(image(1, 1, 1), 1, Loss::BceWithLogits)), &["to 3", "cross_entropy"]);
    refused(open(task(Shape::Features(4), 3, Loss::CrossEntropy)), &["flatten"]);
    refused(open(task(image(4, 2, 2), 3, Loss::CrossEntropy)), &["4 channels"]);
    fs::remove_file(folder.join("b/1.png")).unwrap();
    refused(open(classifier(3)), &["/b: ", "no PNG"]);
}

#[test]
fn broken_images_are_named_at_open_or_else_when_read() {
    let folder = Folder::new();
    folder.put("a/good.png", png(0));
    let mut broken = vec![vec![], b"<html>Not found</html>".to_vec(), b"GIF89a\0\0".to_vec()];
    broken.extend(IMAGE_FORMATS.map(|format| encode(noise(32, 32), format)[..900].to_vec()));
    for bytes in broken {
        folder.put("b/bad.png", bytes);
        refused(open(folder.path(), &classifier(2)), &["b/bad.png"]);
    }
    let mut altered = encode(noise(32, 32), ImageFormat::Png);
    altered[500] ^= 1;
    folder.put("b/bad.png", altered);
    refused(load(&open(folder.path(), &classifier(2)).unwrap()), &["b/bad.png", "damaged"]);
}

#[test]
fn huge_images_are_refused_before_they_are_decoded() {
    let mut bmp = encode(noise(2, 2), ImageFormat::Bmp);
    bmp[18..26].copy_from_slice(&[16_000_u32.to_le_bytes(); 2].concat());
    refused(pixels(&bmp, image(1, 1, 1)), &["claims 16000×16000"]);
    let folder = Folder::new();
    let path = folder.put("blank.png", encode(GrayImage::new(1000, 1000), ImageFormat::Png));
    refused(load(&open_prediction(&path, image(1, 1, 1), 500_000).unwrap()), &["memory"]);
}

#[test]
fn a_panic_in_a_decoder_is_an_error() {
    refused(crate::data::image::guarded::<()>(|| panic!("out of bounds")), &["panicked"]);
}
