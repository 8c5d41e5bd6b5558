//! Captures and graphs.

use super::*;
use crate::driver::graph::Mode;

/// Captures `to = from + 1`, and whatever `more` adds.
fn captured(
    machine: &mut Machine,
    [to, from]: [u64; 2],
    more: impl FnOnce(&mut Machine, Handle),
) -> Result<Handle> {
    let stream = machine.stream();
    machine.begin_capture(stream, Mode::ThreadLocal)?;
    machine.increment(stream, to, from);
    more(machine, stream);
    let draft = machine.end_capture(stream)?;
    let graph = machine.instantiate(draft)?;
    machine.destroy_graph(draft, false)?;
    machine.destroy_stream(stream).map(|()| graph)
}

#[test]
fn a_capture_runs_nothing_and_each_launch_runs_it_all() {
    let mut machine = Machine::new(&[]);
    let (stream, word) = (machine.stream(), machine.word(5));
    let graph = captured(&mut machine, [word; 2], |it, own| it.increment(own, word, word)).unwrap();
    machine.synchronize(0).unwrap();
    assert_eq!(machine.get(stream, word), 5);
    assert!(machine.reported("launch").is_empty());

    (0..3).for_each(|_| machine.launch_graph(graph, stream).unwrap());
    machine.destroy_graph(graph, true).unwrap();
    assert_eq!(machine.get(stream, word), 11);
    assert_eq!(machine.reported("graph").len(), 3);
    assert!(machine.reported("launch").iter().all(|launch| launch["in_graph"] == true));
    assert_fault(machine.launch_graph(graph, stream), Code::InvalidHandle, "not a live graph");
}

#[test]
fn only_an_external_event_is_recorded_by_a_graph() {
    let mut machine = Machine::new(&[]);
    let (stream, word) = (machine.stream(), machine.word(0));
    let [start, external, inner] = [(); 3].map(|()| machine.recorded(stream));
    let graph = captured(&mut machine, [word; 2], |it, own| {
        it.record_in_graph(external, own).unwrap();
        it.record(inner, own).unwrap();
    });
    machine.launch_graph(graph.clone().unwrap(), stream).unwrap();
    machine.synchronize_event(external).unwrap();
    assert!(machine.elapsed(start, external).unwrap() > 0.0);
    assert_fault(machine.elapsed(start, inner), Code::CapturedEvent, "RECORD_EXTERNAL");
    assert_fault(machine.query_event(inner), Code::CapturedEvent, "RECORD_EXTERNAL");
    assert_fault(machine.record_in_graph(start, stream), Code::IllegalState, "not being captured");

    machine.destroy_event(external).unwrap();
    assert_fault(machine.launch_graph(graph.unwrap(), stream), Code::InvalidHandle, "live event");
}

#[test]
fn a_call_that_a_graph_cannot_repeat_spoils_the_capture() {
    type Mistake = fn(&mut Machine, Handle, Handle) -> Result<()>;
    let mistakes: [(Mistake, Code); 7] = [
        (|it, own, _| it.synchronize_stream(own), Code::CaptureUnsupported),
        (|it, own, _| it.query_stream(own), Code::CaptureUnsupported),
        (|it, _, _| it.synchronize(0), Code::CaptureUnsupported),
        (|it, _, _| it.allocate(0, 4).map(drop), Code::CaptureUnsupported),
        (|it, _, event| it.synchronize_event(event), Code::CaptureUnsupported),
        (|it, own, event| it.wait_for_event(own, event), Code::CaptureIsolation),
        (|it, own, _| it.call_in_order(own, || {}), Code::NotSupported),
    ];
    for (mistake, code) in mistakes {
        let mut machine = Machine::new(&[]);
        let (word, event) = (machine.word(0), machine.recorded(0));
        let outcome = captured(&mut machine, [word; 2], |it, own| {
            assert_fault(mistake(it, own, event), code, "")
        });
        assert_eq!(outcome, Err(Error::Refused(Code::CaptureInvalidated)));
    }
}

#[test]
fn only_a_global_capture_binds_other_threads() {
    for mode in [Mode::Global, Mode::ThreadLocal] {
        let mut machine = Machine::new(&[]);
        let (stream, shared) = (machine.stream(), machine.shared);
        machine.begin_capture(stream, mode).unwrap();
        let allocate = move || shared.enter("test").allocate(0, 4).is_ok();
        let allowed = machine.unlocked(|| thread::spawn(allocate).join().unwrap());
        assert_eq!([allowed, machine.end_capture(stream).is_ok()], [mode != Mode::Global; 2]);

        machine.begin_capture(stream, mode).unwrap();
        let end = move || shared.enter("test").end_capture(stream);
        let ended = machine.unlocked(|| thread::spawn(end).join().unwrap());
        assert_fault(ended, Code::CaptureWrongThread, "another thread");
    }
}

#[test]
fn the_default_stream_is_never_captured_and_a_driver_may_refuse_any() {
    let mut machine = Machine::new(&[("CAPTURE", "denied")]);
    let (default, stream) = (machine.gpus[0].default_stream, machine.stream());
    assert_fault(
        machine.begin_capture(default, Mode::Relaxed),
        Code::CaptureUnsupported,
        "default",
    );
    assert_eq!(
        machine.begin_capture(stream, Mode::Relaxed),
        Err(Error::Refused(Code::NotSupported))
    );
}
