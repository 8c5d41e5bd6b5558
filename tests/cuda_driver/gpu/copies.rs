//! Buffers, views and copies, on one stream.

use std::time::Duration;

use gradwire::cuda::{Buffer, Device, Event, Pinned, Stream};

use crate::{assert_refused, open, pinned, read};

#[test]
fn a_device_describes_itself() {
    let (device, _) = open();
    let memory = device.memory().unwrap();
    assert!(0 < memory.free && memory.free <= memory.total);
    assert!(device.capability() >= (7, 5) && device.multiprocessors() > 0);
    assert_eq!(format!("{device:?}"), format!("GPU 0 ({})", device.name()));
    assert!(gradwire::cuda::driver_version().unwrap() >= (12, 0));
    assert_eq!(Device::open(0).unwrap().as_raw(), device.as_raw());
}

#[test]
fn each_copy_touches_only_its_range() {
    let (device, mut stream) = open();
    let mut buffer = device.zeros::<u32>(8).unwrap();
    assert_eq!(read(&mut stream, &buffer), [0; 8]);

    stream.upload(&[1, 2, 3], buffer.view_mut().slice(1..=3).unwrap()).unwrap();
    let (low, high) = buffer.view_mut().split_at(5).unwrap();
    stream.copy(low.as_view().slice(2..4).unwrap(), high.slice(1..).unwrap()).unwrap();
    stream.zero(low.slice(2..3).unwrap()).unwrap();
    let mut host = pinned(&device, &[7, 8, 9, 10]);
    stream.upload_pinned(&host, 2..3, buffer.view_mut().slice(4..5).unwrap()).unwrap();
    stream.download_pinned(buffer.view().slice(6..).unwrap(), &mut host, 1..3).unwrap();

    assert_eq!(host.as_slice().unwrap(), [7, 2, 3, 10]);
    assert_eq!(read(&mut stream, &buffer), [0, 1, 0, 3, 9, 0, 2, 3]);
}

#[test]
fn empty_things_work() {
    let (device, mut stream) = open();
    let (mut empty, mut host) = (device.zeros::<u32>(0).unwrap(), pinned(&device, &[]));
    let full = device.zeros::<u32>(3).unwrap();
    stream.upload(&[], empty.view_mut()).unwrap();
    stream.upload_pinned(&host, .., empty.view_mut()).unwrap();
    stream.download_pinned(empty.view(), &mut host, ..).unwrap();
    stream.copy(full.view().slice(3..).unwrap(), empty.view_mut()).unwrap();
    stream.zero(empty.view_mut()).unwrap();
    assert!(read(&mut stream, &empty).is_empty() && host.as_slice().unwrap().is_empty());
}

#[test]
fn wrong_ranges_and_lengths_are_refused() {
    let (device, mut stream) = open();
    let (mut buffer, other) = (device.zeros::<u32>(4).unwrap(), device.zeros::<u32>(5).unwrap());
    let mut host = pinned(&device, &[0; 3]);
    let (start, end) = (3, 2);
    assert_refused(buffer.view().slice(start..end), &["3..2 is not within 4 elements"]);
    assert_refused(buffer.view().slice(2..5), &["2..5 is not within 4 elements"]);
    assert_refused(buffer.view().slice(..=usize::MAX), &["not within 4 elements"]);
    assert_refused(buffer.view().slice(1..).unwrap().slice(..4), &["not within 3 elements"]);
    assert_refused(buffer.view_mut().split_at(5), &["not within 4 elements"]);
    assert_refused(stream.upload(&[1], buffer.view_mut()), &["1 elements into 4"]);
    assert_refused(stream.download(buffer.view(), &mut [0; 3]), &["4 elements into 3"]);
    assert_refused(stream.copy(other.view(), buffer.view_mut()), &["5 elements into 4"]);
    assert_refused(stream.upload_pinned(&host, .., buffer.view_mut()), &["3 elements into 4"]);
    assert_refused(stream.upload_pinned(&host, ..4, buffer.view_mut()), &["not within 3"]);
    assert_refused(stream.download_pinned(buffer.view(), &mut host, ..4), &["not within 3"]);
    assert_refused(device.zeros::<f64>(usize::MAX), &["147573952589676412920 bytes are needed"]);
    assert_refused(device.pinned::<f64>(usize::MAX), &["cannot pin 147573952589676412920 bytes"]);
}

#[test]
fn events_time_the_work_between_them() {
    let (device, mut stream) = open();
    let mut buffer = device.zeros::<u32>(1 << 20).unwrap();
    let (mut start, mut end) = (device.event().unwrap(), device.event().unwrap());
    assert!(end.is_reached().unwrap());
    stream.record(&mut start).unwrap();
    assert_refused(end.elapsed(&start), &["never recorded"]);
    stream.zero(buffer.view_mut()).unwrap();
    stream.record(&mut end).unwrap();
    assert!(end.elapsed(&start).unwrap() > Duration::ZERO);
    assert_eq!(start.elapsed(&end).unwrap(), Duration::ZERO);
    assert!(start.is_reached().unwrap() && end.is_reached().unwrap());
}

#[test]
fn work_moves_between_threads() {
    fn shared<T: Send + Sync>() {}
    shared::<(Device, Stream, Event, Buffer<f32>, Pinned<f32>)>();

    let (device, mut stream) = open();
    let (host, mut buffer) = (pinned(&device, &[4, 5]), device.zeros(2).unwrap());
    stream.upload_pinned(&host, .., buffer.view_mut()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(read(&mut device.stream().unwrap(), &buffer), [4, 5]));
        }
    });
    // A thread with no context drops the last of each.
    std::thread::spawn(move || drop((device, stream, host, buffer))).join().unwrap();
}
