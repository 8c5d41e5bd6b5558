//! Work runs as late as its order allows, and no later.

use super::*;
use crate::driver::queue::DEPTH;

#[test]
fn a_missing_event_gives_a_stale_result() {
    for (ordered, expected) in [(true, 11), (false, 1)] {
        let mut m = Machine::new(&[]);
        let (producer, consumer, x, y) = (m.stream(), m.stream(), m.word(0), m.word(0));
        m.set(producer, x, 10);
        let event = m.recorded(producer);
        if ordered {
            m.wait_for_event(consumer, event).unwrap();
        }
        m.increment(consumer, y, x);
        // Waiting for everything does not hide the mistake.
        m.synchronize(0).unwrap();
        assert_eq!(m.get(consumer, y), expected);
    }
}

#[test]
fn a_wait_takes_the_record_of_its_time_and_nothing_after() {
    let mut m = Machine::new(&[]);
    let (producer, consumer, x) = (m.stream(), m.stream(), m.word(0));
    m.set(producer, x, 1);
    let event = m.recorded(producer);
    m.wait_for_event(consumer, event).unwrap();
    m.set(producer, x, 2);
    m.record(event, producer).unwrap();
    assert_eq!(m.get(consumer, x), 1);
    m.synchronize_event(event).unwrap();
    assert_eq!(m.get(consumer, x), 2);
}

#[test]
fn an_event_that_was_never_recorded_orders_nothing() {
    let mut m = Machine::new(&[]);
    let (producer, consumer, x) = (m.stream(), m.stream(), m.word(0));
    let event = m.create_event(0, true);
    assert_eq!(m.query_event(event), Ok(()));
    m.wait_for_event(consumer, event).unwrap();
    m.set(producer, x, 1);
    m.record(event, producer).unwrap();
    assert_eq!(m.get(consumer, x), 0);
}

#[test]
fn streams_that_take_turns_run_in_order() {
    let mut m = Machine::new(&[]);
    let (streams, x) = ([m.stream(), m.stream(), m.stream()], m.word(0));
    for turn in 0..300 {
        m.increment(streams[turn % 3], x, x);
        let event = m.recorded(streams[turn % 3]);
        m.wait_for_event(streams[(turn + 1) % 3], event).unwrap();
        m.destroy_event(event).unwrap();
    }
    assert_eq!(m.get(streams[0], x), 300);
}

#[test]
fn only_blocking_streams_are_ordered_against_the_default_one() {
    for (non_blocking, expected) in [(false, [1, 2]), (true, [0, 1])] {
        let mut m = Machine::new(&[]);
        let (stream, x) = (m.create_stream(0, non_blocking), m.word(0));
        m.fill(0, x, &[1, 0, 0, 0], 1, Form::Plain).unwrap();
        let first = m.get(stream, x);
        m.set(stream, x, 2);
        assert_eq!([first, m.get(0, x)], expected);
    }
}

#[test]
fn an_event_orders_the_stream_of_another_gpu() {
    let mut m = Machine::new(&[("GPUS", "2")]);
    let (here, there, x) = (m.stream(), m.create_stream(1, true), m.word(0));
    m.set(here, x, 1);
    let event = m.recorded(here);
    assert_fault(m.record(event, there), Code::InvalidHandle, "a stream of GPU 1");
    m.wait_for_event(there, event).unwrap();
    m.synchronize_stream(there).unwrap();
    assert_eq!(m.get(0, x), 1);
}

#[test]
fn a_host_that_only_watches_a_flag_sees_nothing_until_it_queries() {
    let mut m = Machine::new(&[]);
    let (stream, x, mut flag) = (m.stream(), m.word(0), m.pinned_word());
    m.increment(stream, x, x);
    m.download(0, flag.bytes(), x, Form::Async(stream)).unwrap();
    m.pause();
    assert_eq!(flag.read(), UNWRITTEN.to_le_bytes());
    assert_eq!(m.query_stream(stream), NOT_READY);
    m.until(|m| m.is_reached(m.queues[&stream].end));
    assert_eq!(flag.read(), [1, 0, 0, 0]);
}

#[test]
fn a_query_starts_nothing_after_its_point_and_a_spin_on_it_counts_as_a_wait() {
    let mut m = Machine::new(&[]);
    let (stream, x) = (m.stream(), m.word(0));
    m.increment(stream, x, x);
    let event = m.recorded(stream);
    m.increment(stream, x, x);
    assert_eq!(m.query_event(event), NOT_READY);
    m.until(|m| m.query_event(event).is_ok());
    m.pause();
    assert_eq!(m.reported("wait")[0]["left"], 1);
    assert_eq!(m.get(0, x), 1);
}

#[test]
fn nothing_runs_unasked_until_the_queue_is_full() {
    let mut m = Machine::new(&[]);
    let (stream, x) = (m.stream(), m.word(0));
    (0..DEPTH).for_each(|_| m.increment(stream, x, x));
    assert_eq!(m.get(0, x), 0);
    m.increment(stream, x, x);
    assert_eq!(m.get(0, x), 1);
}

#[test]
fn a_destroyed_stream_finishes_its_work_but_takes_no_more() {
    let mut m = Machine::new(&[]);
    let (stream, x) = (m.stream(), m.word(0));
    m.set(stream, x, 1);
    let event = m.recorded(stream);
    m.destroy_stream(stream).unwrap();
    assert_fault(m.record(event, stream), Code::InvalidHandle, "not a live stream");
    m.synchronize_event(event).unwrap();
    assert_eq!(m.get(0, x), 1);
    assert!(!m.queues.contains_key(&stream));
    m.destroy_event(event).unwrap();
    assert_fault(m.query_event(event), Code::InvalidHandle, "not a live event");
}

#[test]
fn events_time_the_work_between_them() {
    let mut m = Machine::new(&[]);
    let (stream, other, x) = (m.stream(), m.stream(), m.word(0));
    let start = m.recorded(stream);
    m.increment(stream, x, x);
    let middle = m.recorded(stream);
    m.wait_for_event(other, middle).unwrap();
    m.increment(other, x, x);
    let end = m.recorded(other);
    assert_eq!(m.elapsed(start, end), Err(Error::Refused(Code::NotReady)));
    m.synchronize_event(end).unwrap();
    let one = m.elapsed(start, middle).unwrap();
    assert!(one > 0.0);
    assert_eq!(m.elapsed(start, end), Ok(2.0 * one));

    let (unrecorded, untimed) = (m.create_event(0, true), m.create_event(0, false));
    m.record(untimed, stream).unwrap();
    for event in [unrecorded, untimed] {
        assert_eq!(m.elapsed(start, event), Err(Error::Refused(Code::InvalidHandle)));
    }
}

#[test]
fn the_report_tells_a_stall_from_a_wait_that_leaves_work_queued() {
    let mut m = Machine::new(&[]);
    let (stream, x) = (m.stream(), m.word(0));
    m.increment(stream, x, x);
    let event = m.recorded(stream);
    m.increment(stream, x, x);
    m.synchronize_event(event).unwrap();
    // This one does not block.
    m.synchronize_event(event).unwrap();
    m.synchronize_stream(stream).unwrap();
    // These two may.
    m.upload(0, x, &[0; 4], Form::Async(stream)).unwrap();
    m.free(0, x).unwrap();
    let left: Vec<_> = m.reported("wait").iter().map(|wait| wait["left"].clone()).collect();
    assert_eq!(left, [1, 0, 0, 0]);
}

#[test]
fn a_fault_sticks_to_its_gpu_until_the_context_is_released() {
    let mut m = Machine::new(&[("GPUS", "2")]);
    let (stream, other, x) = (m.stream(), m.stream(), m.word(0));
    m.increment(stream, x + 4, x);
    let failed = Err(Error::Refused(Code::IllegalAddress));
    assert_eq!(m.synchronize_stream(stream), failed);
    assert_eq!(m.synchronize_stream(other), failed);
    assert_eq!(m.usable(0).map(drop), failed);
    assert_eq!(m.usable(1), Ok(1));
    let [fault] = &m.reported("fault")[..] else { panic!("it must be reported once") };
    assert!(fault["message"].as_str().unwrap().contains("kernel increment"), "{fault}");

    m.release(0).unwrap();
    m.retain(0);
    assert_eq!(m.usable(0), Ok(0));
}
