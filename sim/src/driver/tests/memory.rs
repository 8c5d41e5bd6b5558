//! Allocations, copies, and what a context takes with it.

use super::*;

#[test]
fn memory_runs_out_and_comes_back() {
    let mut m = Machine::new(&[("MEMORY", "4096"), ("GPUS", "2")]);
    let address = m.allocate(0, 3000).unwrap();
    assert_eq!([m.free_bytes(0), m.free_bytes(1)], [1024, 4096]);
    for bytes in [1025, usize::MAX] {
        assert_eq!(m.allocate(0, bytes), Err(Error::Refused(Code::OutOfMemory)));
    }
    assert_fault(m.allocate(0, 0), Code::InvalidValue, "empty");
    assert_fault(m.free(1, address), Code::InvalidValue, "no allocation of GPU 1");
    m.free(0, address).unwrap();
    assert_fault(m.free(0, address), Code::InvalidValue, "no allocation of GPU 0");
    assert_ne!(m.allocate(0, 4096).unwrap(), address);
}

#[test]
fn a_pageable_upload_takes_its_bytes_at_once_but_lands_late() {
    for plain in [true, false] {
        let mut m = Machine::new(&[]);
        let (stream, other, x) = (if plain { 0 } else { m.stream() }, m.stream(), m.word(0));
        let form = if plain { Form::Plain } else { Form::Async(stream) };
        m.upload(0, x, &5u32.to_le_bytes(), form).unwrap();
        assert_eq!([m.get(other, x), m.get(stream, x)], [0, 5]);
    }
}

#[test]
fn a_memset_and_a_device_copy_land_late() {
    let mut m = Machine::new(&[]);
    let (other, x, y) = (m.stream(), m.word(1), m.word(2));
    m.fill(0, x, &[0], 4, Form::Plain).unwrap();
    m.copy(0, y, x, 4, Form::Plain).unwrap();
    assert_eq!([m.get(other, x), m.get(other, y)], [1, 2]);
    assert_eq!([m.get(0, x), m.get(0, y)], [0, 0]);
}

#[test]
fn pinned_memory_that_is_reused_too_soon_uploads_the_new_bytes() {
    for (plain, expected) in [(true, 1), (false, 2)] {
        let mut m = Machine::new(&[]);
        let (x, mut staging) = (m.word(0), m.pinned_word());
        staging.bytes().copy_from_slice(&[1, 0, 0, 0]);
        m.upload(0, x, staging.bytes(), if plain { Form::Plain } else { Form::Async(0) }).unwrap();
        staging.bytes()[0] = 2;
        assert_eq!(m.get(0, x), expected);
    }
}

#[test]
fn a_plain_download_to_pinned_memory_waits() {
    let mut m = Machine::new(&[]);
    let (x, mut staging) = (m.word(0), m.pinned_word());
    m.set(0, x, 3);
    m.download(0, staging.bytes(), x, Form::Plain).unwrap();
    assert_eq!(staging.bytes(), [3, 0, 0, 0]);
}

#[test]
fn fresh_memory_does_not_read_as_zero() {
    let mut m = Machine::new(&[]);
    let x = m.allocate(0, 4).unwrap();
    assert_eq!(m.get(0, x), UNWRITTEN);
}

#[test]
fn bad_copies_are_caught_as_they_are_queued() {
    let mut m = Machine::new(&[("GPUS", "2")]);
    let (x, elsewhere) = (m.allocate(0, 16).unwrap(), m.allocate(1, 16).unwrap());
    let (form, invalid) = (Form::Async(m.stream()), Code::InvalidValue);
    assert_fault(m.upload(0, x + 1, &[0; 16], form), invalid, "16 bytes at offset 1");
    assert_fault(m.download(0, &mut [0; 17], x, form), invalid, "17 bytes at offset 0");
    assert_fault(m.copy(0, x + 4, x, 8, form), invalid, "overlap");
    assert_fault(m.copy(0, x, elsewhere, 8, form), invalid, "out-of-bounds");
    assert_fault(m.fill(0, x + 2, &[0; 4], 1, form), invalid, "not aligned");
    assert_fault(m.fill(0, x, &[0; 4], usize::MAX, form), invalid, "out-of-bounds");
    assert_fault(m.fill(1, elsewhere, &[0], 1, form), Code::InvalidHandle, "a stream of GPU 0");
    assert_eq!(m.copy(0, 0, 0, 0, form), Ok(()));
    assert_eq!(m.copy(0, x + 8, x, 8, form), Ok(()));
}

#[test]
fn freeing_memory_under_queued_work_is_a_fault() {
    for kernel in [true, false] {
        let mut m = Machine::new(&[]);
        let x = m.word(0);
        if kernel {
            m.increment(0, x, x)
        } else {
            m.set(0, x, 1)
        }
        m.free(0, x).unwrap();
        assert_eq!(m.synchronize(0), Err(Error::Refused(Code::IllegalAddress)));
    }
}

#[test]
fn freeing_pinned_memory_under_a_queued_copy_is_a_fault() {
    for waited in [true, false] {
        let mut m = Machine::new(&[]);
        let (x, mut staging) = (m.word(0), m.pinned_word());
        m.upload(0, x, staging.bytes(), Form::Async(0)).unwrap();
        let address = staging.bytes().as_ptr().addr();
        drop(staging);
        if waited {
            m.synchronize(0).unwrap();
            assert_eq!(m.free_pinned(address), Ok(()));
            assert_fault(m.free_pinned(address), Code::InvalidValue, "no pinned allocation");
        } else {
            assert_fault(m.free_pinned(address), Code::InvalidValue, "a queued copy");
        }
    }
}

#[test]
fn the_last_release_ends_all_that_a_context_owns() {
    let mut m = Machine::new(&[]);
    let (stream, x, function) = (m.stream(), m.word(0), m.kernel());
    m.retain(0);
    m.release(0).unwrap();
    assert_eq!(m.get(stream, x), 0);

    m.release(0).unwrap();
    assert_fault(m.usable(0), Code::ContextIsDestroyed, "after its last release");
    assert_fault(m.release(0), Code::InvalidContext, "not retained");
    m.retain(0);
    assert_eq!(m.free_bytes(0), m.settings.memory);
    assert_fault(m.synchronize_stream(stream), Code::InvalidHandle, "not a live stream");
    assert_fault(m.opt_in(function, 0), Code::InvalidHandle, "not a live function");
    assert_fault(m.fill(0, x, &[0], 4, Form::Plain), Code::InvalidValue, "out-of-bounds");
}
