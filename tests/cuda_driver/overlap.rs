//! Nothing waits for more than it must. Only the simulator is sure to leave later work undone.

use gradwire::cuda::{Buffer, Device, Event, Stream};

use crate::{open, pinned, read, simulated, uploading};

/// Queues some work, and returns an event after it. The buffer must be kept.
fn later_work(device: &Device, stream: &mut Stream) -> (Event, Buffer<u32>) {
    let (mut buffer, mut event) = (device.zeros(1).unwrap(), device.event().unwrap());
    stream.zero(buffer.view_mut()).unwrap();
    stream.record(&mut event).unwrap();
    (event, buffer)
}

#[test]
fn pinned_memory_waits_for_nothing_after_its_copies() {
    simulated(&[], || {
        let (device, mut stream) = open();
        let (buffer, mut host) = uploading(&mut stream, &[1, 2]);
        let mut back = pinned(&device, &[0; 2]);
        stream.download_pinned(buffer.view(), &mut back, ..).unwrap();
        let (later, _kept) = later_work(&device, &mut stream);
        host.as_mut_slice().unwrap().fill(0);
        assert_eq!(back.as_slice().unwrap(), [1, 2]);
        assert!(!later.is_reached().unwrap());
    });
}

#[test]
fn streams_that_an_event_orders_still_overlap() {
    simulated(&[], || {
        let (device, mut writer) = open();
        let (mut reader, mut ready) = (device.stream().unwrap(), device.event().unwrap());
        let (buffer, _host) = uploading(&mut writer, &[1, 2]);
        writer.record(&mut ready).unwrap();
        let (later, _kept) = later_work(&device, &mut writer);
        reader.wait(&ready).unwrap();
        assert_eq!(read(&mut reader, &buffer), [1, 2]);
        assert!(!later.is_reached().unwrap());
    });
}
