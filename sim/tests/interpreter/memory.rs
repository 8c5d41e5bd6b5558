//! Global memory, as the host sees it.

use gradwire_sim::FaultKind::{OutOfBounds, Uninitialized};
use gradwire_sim::Memory;

#[test]
fn a_copy_carries_the_holes_with_it() {
    let memory = Memory::new(0);
    let (from, to) = (memory.allocate(40), memory.allocate(50));
    memory.fill(from + 2, &[1, 2], 17).unwrap();
    memory.fill(to, &[9], 50).unwrap();
    memory.copy(to + 5, from, 40).unwrap();

    let mut bytes = [0; 50];
    memory.read(to, &mut bytes).unwrap();
    assert_eq!(
        bytes[..],
        [&[9; 5][..], &[0xff; 2], &[1, 2].repeat(17), &[0xff; 4], &[9; 5]].concat()
    );
    memory.check_written(to + 7, 34).unwrap();
    assert_eq!(memory.check_written(to + 7, 35).unwrap_err().kind, Uninitialized);
}

#[test]
fn freed_and_foreign_addresses_are_never_valid() {
    let (memory, other) = (Memory::new(0), Memory::new(1));
    let (stale, foreign) = (memory.allocate(64), other.allocate(64));
    assert!(memory.free(stale + 1).is_err());
    memory.free(stale).unwrap();
    let fresh = memory.allocate(64);
    assert_eq!((memory.used(), memory.allocation(fresh + 63)), (64, Some(fresh..fresh + 64)));
    for address in [stale, foreign, fresh + 64, fresh - 1] {
        assert_eq!(memory.write(address, &[0]).unwrap_err().kind, OutOfBounds);
    }
}
