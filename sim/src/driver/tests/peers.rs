//! Memory that a GPU does not own: its peers' and the host's. IPC takes processes, and so is in
//! `tests/simulator`.

use serde_json::json;

use super::*;
use crate::driver::pinned::Pinned;

const ILLEGAL: Result<()> = Err(Error::Refused(Code::IllegalAddress));

/// Has GPU `gpu` store 8 in a word of the other one, and gives what that word then holds.
fn store_across(m: &mut Machine, gpu: usize) -> Result<u32> {
    let (own, other) = (m.word_on(gpu, 7), m.word_on(1 - gpu, 0));
    m.increment_on(gpu, other, own);
    m.synchronize(gpu)?;
    let mut bytes = [0; 4];
    m.download(1 - gpu, &mut bytes, other, Form::Plain)?;
    Ok(u32::from_le_bytes(bytes))
}

#[test]
fn peer_access_is_one_way() {
    let mut m = Machine::new(&[("GPUS", "2")]);
    assert_eq!([m.can_access_peer(0, 1), m.can_access_peer(0, 0)], [true, false]);
    assert_fault(m.enable_peer(0, 0), Code::InvalidDevice, "its own peer");
    m.enable_peer(0, 1).unwrap();
    assert_eq!(m.enable_peer(0, 1), Err(Error::Refused(Code::PeerAccessAlreadyEnabled)));
    assert_eq!(m.disable_peer(1, 0), Err(Error::Refused(Code::PeerAccessNotEnabled)));
    assert_eq!(store_across(&mut m, 0), Ok(8));
    let run = &m.reported("run")[0];
    assert_eq!(run["device"], 0);
    assert_eq!(run["links"], json!([{"gpu": 1, "stored": 4, "loaded": 0, "flags": 0}]));
    assert_eq!(store_across(&mut m, 1).map(drop), ILLEGAL);
}

#[test]
fn peer_access_ends_when_it_is_disabled_or_either_context_ends() {
    for released in [None, Some(0), Some(1)] {
        let mut m = Machine::new(&[("GPUS", "2")]);
        m.enable_peer(0, 1).unwrap();
        match released {
            Some(gpu) => m.release(gpu).map(|()| m.open(gpu)).unwrap(),
            None => m.disable_peer(0, 1).unwrap(),
        }
        assert_eq!(store_across(&mut m, 0).map(drop), ILLEGAL);
    }
}

#[test]
fn denied_access_is_refused_and_broken_access_loses_stores() {
    let mut m = Machine::new(&[("GPUS", "2"), ("PEER", "denied")]);
    assert!(!m.can_access_peer(0, 1));
    assert_eq!(m.enable_peer(0, 1), Err(Error::Refused(Code::PeerAccessUnsupported)));

    let mut m = Machine::new(&[("GPUS", "2"), ("PEER", "broken")]);
    assert!(m.can_access_peer(0, 1));
    m.enable_peer(0, 1).unwrap();
    assert_eq!(store_across(&mut m, 0), Ok(0));
}

#[test]
fn kernels_reach_only_the_host_memory_that_is_mapped_for_their_gpu() {
    let cases = [(Mapping::None, 0), (Mapping::OwnGpu, 1), (Mapping::EveryGpu, 2)];
    for (mapping, gpus_served) in cases {
        let mut m = Machine::new(&[("GPUS", "2")]);
        let address = m.allocate_pinned(0, 8, mapping).unwrap();
        let span = Span::new(&m.pinned[&address], 0, 8).unwrap();
        for gpu in 0..2 {
            let (x, to) = (m.word_on(gpu, 7), address + 4 * gpu);
            m.increment_on(gpu, to as u64, x);
            if gpu < gpus_served {
                assert_eq!(
                    (m.device_pointer(gpu, to), m.synchronize(gpu)),
                    (Ok(to as u64), Ok(()))
                );
                assert_eq!(span.read()[4 * gpu..][..4], [8, 0, 0, 0]);
            } else {
                assert_fault(m.device_pointer(gpu, to), Code::InvalidValue, "not mapped");
                assert_eq!(m.synchronize(gpu), ILLEGAL);
            }
        }
    }
}

#[test]
#[allow(unsafe_code)]
fn the_programs_memory_is_registered_once_and_given_back() {
    let words = Box::leak(Box::new([7u32, 0, 0])).as_mut_ptr();
    // SAFETY: the words are never freed.
    let part =
        |first, count: usize| unsafe { Pinned::adopt(0, words.add(first).cast(), 4 * count) };
    let (mut m, start) = (Machine::new(&[]), words.addr() as u64);
    m.register(part(0, 2).unwrap(), Mapping::OwnGpu).unwrap();
    let again = m.register(part(1, 2).unwrap(), Mapping::None);
    assert_eq!(again, Err(Error::Refused(Code::AlreadyRegistered)));
    m.register(part(2, 1).unwrap(), Mapping::None).unwrap();
    m.increment(0, start + 4, start);
    m.synchronize(0).unwrap();
    assert_fault(m.free_pinned(words.addr()), Code::InvalidValue, "no pinned allocation");
    m.unregister(words.addr()).unwrap();
    // SAFETY: no work uses the words any more.
    assert_eq!(unsafe { *words.add(1) }, 8);
    assert_fault(m.unregister(words.addr()), Code::NotRegistered, "no registered memory");
    m.increment(0, start + 4, start);
    assert_eq!(m.synchronize(0), ILLEGAL);

    let mut m = Machine::new(&[("REGISTER", "denied")]);
    let denied = m.register(part(0, 2).unwrap(), Mapping::OwnGpu);
    assert_eq!(denied, Err(Error::Refused(Code::NotSupported)));
}

#[test]
fn pool_memory_is_freed_in_stream_order_and_has_no_handle() {
    let mut m = Machine::new(&[]);
    let (stream, y) = (m.stream(), m.word(0));
    let x = m.allocate_pooled(0, 4, stream).unwrap();
    assert_eq!(m.get_handle(0, x).map(drop), Err(Error::Refused(Code::InvalidValue)));
    m.set(stream, x, 1);
    m.increment(stream, y, x);
    m.free_in_order(0, x, stream).unwrap();
    assert_eq!(m.get(stream, y), 2);
    m.increment(stream, y, x);
    assert_eq!(m.synchronize(0), ILLEGAL);
}

#[test]
fn the_visible_gpus_are_listed_by_number_or_uuid_up_to_the_first_bad_entry() {
    let here = settings(&[("GPUS", "4")]).unwrap();
    let uuid = format!("{:032x}", u128::from_be_bytes(here.uuid(3)));
    let by_uuid = format!("GPU-{}-{},0", &uuid[..8], &uuid[8..12]);
    assert_eq!(here.visible(None), Ok(vec![0, 1, 2, 3]));
    for (list, visible) in [("2, 0", [2, 0]), ("1,3,-1,0", [1, 3]), (&by_uuid, [3, 0])] {
        assert_eq!(here.visible(Some(list)), Ok(visible.into()));
    }
    for list in ["", "4,0", "none", "GPU-"] {
        assert_eq!(here.visible(Some(list)), Err(Code::NoDevice));
    }
    assert_eq!(here.visible(Some("1,1")), Err(Code::InvalidDevice));
    assert_ne!(here.uuid(0), here.uuid(1));
    assert_ne!(here.uuid(0), Settings { host: !here.host, ..here }.uuid(0));
}
