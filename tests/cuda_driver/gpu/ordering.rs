//! Safe code cannot free, read or overwrite what queued work still uses.

use crate::{open, pinned, read, uploading};

#[test]
fn a_read_follows_another_streams_write() {
    let (device, mut writer) = open();
    let (buffer, _host) = uploading(&mut writer, &[1, 2, 3]);
    assert_eq!(read(&mut device.stream().unwrap(), &buffer), [1, 2, 3]);
}

#[test]
fn a_write_follows_other_streams_reads_and_writes() {
    let (device, mut first) = open();
    let (mut buffer, _host) = uploading(&mut first, &[1, 2]);
    let mut readers = [(); 2].map(|()| (device.stream().unwrap(), device.zeros(2).unwrap()));
    for (stream, copy) in &mut readers {
        stream.copy(buffer.view(), copy.view_mut()).unwrap();
    }
    device.stream().unwrap().upload(&[3, 4], buffer.view_mut()).unwrap();
    for (stream, copy) in &mut readers {
        assert_eq!(read(stream, copy), [1, 2]);
    }

    first.zero(buffer.view_mut()).unwrap();
    device.stream().unwrap().upload(&[5, 6], buffer.view_mut()).unwrap();
    assert_eq!(read(&mut first, &buffer), [5, 6]);
}

#[test]
fn an_event_covers_only_the_writes_before_it() {
    let (device, mut writer) = open();
    let (mut reader, mut event) = (device.stream().unwrap(), device.event().unwrap());
    let (mut buffer, _first) = uploading(&mut writer, &[1]);
    let second = pinned(&device, &[2]);
    writer.record(&mut event).unwrap();
    writer.upload_pinned(&second, .., buffer.view_mut()).unwrap();
    reader.wait(&event).unwrap();
    event.synchronize().unwrap();
    assert_eq!(read(&mut reader, &buffer), [2]);
}

#[test]
fn dropping_anything_leaves_queued_work_whole() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (device, mut stream) = open();
        let mut kept = device.zeros(3).unwrap();
        let (source, host) = uploading(&mut stream, &[7, 8, 9]);
        stream.copy(source.view(), kept.view_mut()).unwrap();
        let mut things: [Option<Box<dyn Send>>; 3] =
            [Some(Box::new(source)), Some(Box::new(host)), Some(Box::new(stream))];
        order.into_iter().for_each(|index| things[index] = None);
        // These may take the memory that was just freed.
        let _reused = (device.zeros::<u32>(3).unwrap(), pinned(&device, &[0; 3]));
        assert_eq!(read(&mut device.stream().unwrap(), &kept), [7, 8, 9]);
    }
}

#[test]
fn pinned_memory_is_not_changed_under_its_uploads() {
    let (device, mut first) = open();
    let (mut second, mut other) = (device.stream().unwrap(), device.zeros(2).unwrap());
    let (buffer, mut host) = uploading(&mut first, &[1, 2]);
    second.upload_pinned(&host, .., other.view_mut()).unwrap();
    host.as_mut_slice().unwrap().fill(0);
    assert_eq!([read(&mut first, &buffer), read(&mut second, &other)], [[1, 2]; 2]);

    // The driver does not stage a slice that happens to be pinned.
    let mut host = pinned(&device, &[3, 4]);
    second.upload(host.as_slice().unwrap(), other.view_mut()).unwrap();
    host.as_mut_slice().unwrap().fill(0);
    assert_eq!(read(&mut second, &other), [3, 4]);
}
