//! Links to a peer's memory: which there are, what crosses them, and broken ones.

use gradwire_sim::FaultKind::{OutOfBounds, Uninitialized};
use gradwire_sim::{Health, Link, Owner};

use crate::{Gpu, INBOX, THREADS};

const PUSH: &str = "st.global.u32 [%theirs], %t;";
const PULL: &str = "ld.global.u32 %r0, [%theirs]; st.global.u32 [%mine], %r0;";

#[test]
fn peer_access_is_one_way_and_can_be_withdrawn() {
    let (a, b) = (Gpu::new(0), Gpu::new(1));
    assert_eq!(a.run(PUSH, b.inbox).unwrap_err().kind, OutOfBounds);
    assert!(a.memory.enable_peer(&b.memory, Health::Sound));
    assert!(!a.memory.enable_peer(&b.memory, Health::Sound));
    a.run(PUSH, b.inbox).unwrap();
    assert_eq!(b.words(b.inbox), (0..THREADS).collect::<Vec<_>>());
    assert_eq!(b.run(PUSH, a.inbox).unwrap_err().kind, OutOfBounds);
    assert!(a.memory.free(b.inbox).is_err());
    assert!(a.memory.disable_peer(&b.memory) && !a.memory.disable_peer(&b.memory));
    assert_eq!(a.run(PUSH, b.inbox).unwrap_err().kind, OutOfBounds);
}

#[test]
fn an_import_has_the_bytes_the_holes_and_the_bounds_of_its_allocation() {
    let (a, b) = (Gpu::new(0), Gpu::new(1));
    let fresh = b.memory.allocate(INBOX);
    b.memory.write(fresh + 5, &[7]).unwrap();
    assert!(b.memory.export(fresh + 16).is_err());
    let export = b.memory.export(fresh).unwrap();
    assert_eq!((b.memory.export(fresh).unwrap(), export.device()), (export, 1));
    let import = a.memory.import(&export, Health::Sound).unwrap();

    let mut bytes = [0; 3];
    a.memory.read(import + 4, &mut bytes).unwrap();
    assert_eq!(bytes, [0xff, 7, 0xff]);
    assert_eq!(a.run(PULL, import).unwrap_err().kind, Uninitialized);
    assert_eq!(a.run("st.global.u32 [%peer+8192], 0;", import).unwrap_err().kind, OutOfBounds);
    a.run(PUSH, import).unwrap();
    assert_eq!(b.words(fresh), (0..THREADS).collect::<Vec<_>>());

    assert!(a.memory.free(import).is_err() && a.memory.export(import).is_err());
    assert!(b.memory.is_imported(fresh) && b.memory.close(fresh).is_err());
    a.memory.close(import).unwrap();
    assert!(!b.memory.is_imported(fresh));
    b.memory.free(fresh).unwrap();
    b.memory.export(b.inbox).unwrap();
    assert!(a.memory.import(&export, Health::Sound).is_err());
    assert!(a.memory.import(&bytemuck::Zeroable::zeroed(), Health::Sound).is_err());
}

#[test]
fn bytes_are_counted_for_each_link_with_flags_apart() {
    let (a, b) = (Gpu::new(0), Gpu::new(5));
    a.memory.enable_peer(&b.memory, Health::Sound);
    let body = format!(
        "{PULL} setp.lt.u32 %p0, %t, 3; @%p0 st.volatile.global.u16 [%theirs], 1;
        @%first st.release.sys.global.u64 [%peer], 1; @%first ld.relaxed.sys.u32 %r0, [%peer+8];"
    );
    let links = a.run(&body, b.inbox).unwrap().links;
    assert_eq!(links, [Link { gpu: Owner::Gpu(5), stored: 6, loaded: 256, flags: 12 }]);
    let json = serde_json::to_string(&[links[0].gpu, Owner::Host]).unwrap();
    assert_eq!(json, r#"[5,"host"]"#);
    assert_eq!(a.run(PULL, a.inbox).unwrap().links, []);
}

#[test]
fn a_broken_link_loses_stores_and_gives_junk() {
    let (a, b) = (Gpu::new(0), Gpu::new(1));
    a.memory.enable_peer(&b.memory, Health::Broken);
    let import = a.memory.import(&b.memory.export(b.inbox).unwrap(), Health::Broken).unwrap();
    for address in [b.inbox, import] {
        a.run(&format!("{PUSH} st.release.sys.global.u32 [%theirs], 1;"), address).unwrap();
        a.memory.fill(address, &[1], INBOX).unwrap();
        assert_eq!(b.words(b.inbox), [0; THREADS as usize]);
        a.run(PULL, address).unwrap();
        assert!(a.words(a.inbox).iter().chain(&a.words(address)).all(|&word| word > THREADS));
    }
}
