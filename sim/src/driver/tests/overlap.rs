//! Work that waits for others: what goes on beside it, what it holds up, and how it ends.

use std::sync::mpsc;

use super::*;

#[test]
fn a_query_starts_a_kernel_that_then_waits_for_the_host() {
    let mut m = Machine::new(&[]);
    let (stream, x, mut flag) = (m.stream(), m.word(0), m.flag());
    m.spin(0, stream, flag.address);
    m.increment(stream, x, x);
    m.pause();
    assert!(m.gpus[0].running.is_empty(), "nothing has asked for it");
    assert_eq!(m.query_stream(stream), NOT_READY);
    m.until(|m| m.gpus[0].is_waiting());
    assert_eq!(m.query_stream(stream), NOT_READY);
    flag.raise();
    assert_eq!(m.get(stream, x), 1);
    assert!(m.reported("fault").is_empty());
}

#[test]
fn other_streams_and_gpus_go_on_beside_a_waiting_kernel() {
    let mut m = Machine::new(&[("GPUS", "2")]);
    let (waiting, free, there) = (m.stream(), m.stream(), m.create_stream(1, true));
    let (x, mut flag) = (m.word(0), m.flag());
    m.spin(0, waiting, flag.address);
    m.spin(1, there, flag.address);
    assert_eq!([m.query_stream(waiting), m.query_stream(there)], [NOT_READY, NOT_READY]);
    m.until(|m| m.gpus.iter().all(|gpu| gpu.is_waiting()));
    m.increment(free, x, x);
    assert_eq!(m.get(free, x), 1);
    flag.raise();
    assert_eq!([m.synchronize(0), m.synchronize(1)], [Ok(()), Ok(())]);
}

#[test]
fn kernels_that_need_to_overlap_hang_when_run_one_at_a_time() {
    for serial in ["0", "1"] {
        let mut m = Machine::new(&[("SERIAL", serial)]);
        let (first, second, mut flag) = (m.stream(), m.stream(), m.flag());
        m.spin(0, first, flag.address);
        m.call_in_order(second, move || flag.raise()).unwrap();
        assert_eq!(m.query_stream(first), NOT_READY);
        m.until(|m| m.gpus[0].is_waiting());
        m.release(0).unwrap();
        match &m.reported("fault")[..] {
            [] => assert_eq!(serial, "0"),
            [fault] if serial == "1" => {
                let message = fault["message"].as_str().unwrap();
                assert!(message.contains("still spins") && message.contains("kernel spin"));
            }
            faults => panic!("{faults:?}"),
        }
    }
}

#[test]
fn one_at_a_time_means_in_the_order_of_queueing() {
    let mut m = Machine::new(&[("SERIAL", "1")]);
    let (streams, x) = ([m.stream(), m.stream()], m.word(0));
    m.set(streams[0], x, 10);
    m.increment(streams[1], x, x);
    assert_eq!(m.get(streams[1], x), 11);
}

#[test]
fn freeing_and_loading_block_behind_a_waiting_kernel_but_other_threads_do_not() {
    type Blocking = fn(&mut Call, u64, Handle) -> Result<()>;
    let calls: [Blocking; 4] = [
        |call, x, _| call.free(0, x),
        |call, _, module| call.find_function(module, "increment").map(drop),
        |call, _, module| call.unload_module(module),
        |call, _, _| call.load_module(0, PTX.as_bytes()).map(drop),
    ];
    for blocking in calls {
        let mut m = Machine::new(&[]);
        let module = m.load_module(0, PTX.as_bytes()).unwrap();
        let (stream, x, mut flag, shared) = (m.stream(), m.word(0), m.flag(), m.shared);
        m.spin(0, stream, flag.address);
        assert_eq!(m.query_stream(stream), NOT_READY);
        let other = thread::spawn(move || blocking(&mut shared.enter("other"), x, module));
        m.until(|m| m.blocked == 1 && m.gpus[0].is_waiting());
        m.pause();
        assert!(!other.is_finished());
        flag.raise();
        assert_eq!(m.unlocked(|| other.join().unwrap()), Ok(()));
    }
}

#[test]
fn a_host_function_holds_up_its_own_stream_alone() {
    let mut m = Machine::new(&[]);
    let (stream, other, x, mut staging) = (m.stream(), m.stream(), m.word(5), m.pinned_word());
    let ((go, gone), (tell, told)) = (mpsc::channel(), mpsc::channel());
    m.download(0, staging.bytes(), x, Form::Async(stream)).unwrap();
    let function = move || {
        tell.send(staging.read()[0]).unwrap();
        gone.recv().unwrap()
    };
    m.call_in_order(stream, function).unwrap();
    m.increment(stream, x, x);
    assert_eq!(m.query_stream(stream), NOT_READY);
    assert_eq!(m.unlocked(|| told.recv()), Ok(5));
    assert_eq!(m.get(other, x), 5);
    go.send(()).unwrap();
    assert_eq!(m.get(stream, x), 6);
}

#[test]
fn a_host_function_that_outlasts_its_context_is_a_fault() {
    let mut m = Machine::new(&[]);
    let (stream, (go, gone)) = (m.stream(), mpsc::channel());
    m.call_in_order(stream, move || gone.recv().unwrap()).unwrap();
    m.release(0).unwrap();
    assert!(m.reported("fault")[0]["message"].as_str().unwrap().contains("still blocks"));
    m.open(0);
    go.send(()).unwrap();
    let x = m.word(1);
    m.increment(0, x, x);
    assert_eq!(m.get(0, x), 2);
}

#[test]
fn a_fault_ends_the_kernels_that_wait_on_its_gpu() {
    let mut m = Machine::new(&[]);
    let (waiting, faulty, x, flag) = (m.stream(), m.stream(), m.word(0), m.flag());
    m.spin(0, waiting, flag.address);
    m.increment(faulty, x + 4, x);
    assert_eq!(m.query_stream(waiting), NOT_READY);
    m.until(|m| m.gpus[0].is_waiting());
    assert_eq!(m.synchronize(0), Err(Error::Refused(Code::IllegalAddress)));
    m.until(|m| m.gpus[0].running.is_empty());
    assert_eq!(m.reported("fault").len(), 1);
}

#[test]
fn the_reports_waits_do_not_depend_on_how_far_the_gpu_has_come() {
    let mut m = Machine::new(&[]);
    let (stream, x) = (m.stream(), m.word(0));
    m.increment(stream, x, x);
    let event = m.recorded(stream);
    m.increment(stream, x, x);
    assert_eq!(m.query_stream(stream), NOT_READY);
    m.until(|m| m.is_reached(m.queues[&stream].end));
    m.synchronize_event(event).unwrap();
    let [wait] = &m.reported("wait")[..] else { panic!("there is one wait") };
    assert_eq!([&wait["ran"], &wait["left"]], [2, 1]);
}
