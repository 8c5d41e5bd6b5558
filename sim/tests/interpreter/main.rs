//! The interpreter, on kernels written by hand so that these tests need no CUDA toolkit.

mod counters;
mod faults;
mod hopper;
mod instructions;
mod memory;
mod warps;

use gradwire_sim::{Counters, Fault, Launch, Memory, Module};

/// The words in each of the kernel's two arrays.
const WORDS: usize = 1024;

/// A kernel named `trial` around a body, which finds these ready:
///
/// - `%t`, the thread's number, and `tile`, 4096 shared bytes;
/// - `%in`, an array whose words hold their own index, and `%out`, one that was never written;
/// - `%from`, `%to` and `%slot`, the addresses of word `%t` of `%in`, `%out` and `tile`;
/// - free registers `%p0…`, `%h0…` (16 bits), `%r0…` and `%d0…` (64 bits).
fn ptx(body: &str) -> String {
    format!(
        ".version 8.0
        .target sm_80
        .address_size 64
        .const .align 4 .b8 table[8] = {{1, 0, 0, 0, 7, 1}};
        .extern .shared .align 16 .b8 dynamic[];
        .visible .entry trial(.param .u64 input, .param .u64 .ptr .align 1 output)
        .maxntid 256, 1, 1
        {{
            .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %slot;
            .reg .b64 %d<8>, %in, %out, %from, %to;
            .shared .align 16 .b8 tile[4096];
            ld.param.u64 %in, [input]; ld.param.u64 %out, [output];
            mov.u32 %t, %tid.x;
            mad.wide.u32 %from, %t, 4, %in; mad.wide.u32 %to, %t, 4, %out;
            mov.u32 %slot, tile; mad.lo.u32 %slot, %t, 4, %slot;
            {body}
            ret;
        }}"
    )
}

#[derive(Debug)]
struct Outcome {
    output: Vec<u32>,
    counters: Counters,
}

fn launch(ptx: &str, launch: &Launch) -> Result<Outcome, Fault> {
    let memory = Memory::new(0);
    let arrays = [memory.allocate(4 * WORDS), memory.allocate(4 * WORDS)];
    let mut words: Vec<u32> = (0..WORDS as u32).collect();
    memory.write(arrays[0], bytemuck::cast_slice(&words))?;
    let kernel = Module::parse(ptx)?.kernel("trial").unwrap();
    let counters = kernel.run(launch, bytemuck::cast_slice(&arrays), &memory)?;
    memory.read(arrays[1], bytemuck::cast_slice_mut(&mut words))?;
    Ok(Outcome { output: words, counters })
}

/// Runs a body in one block.
fn try_run(threads: u32, body: &str) -> Result<Outcome, Fault> {
    launch(&ptx(body), &Launch::new(1, threads))
}

fn run(threads: u32, body: &str) -> Outcome {
    try_run(threads, body).unwrap_or_else(|fault| panic!("{fault}\n{body}"))
}

/// Checks what a body leaves in each thread's `%r0`.
#[track_caller]
fn assert_each(threads: u32, body: &str, expected: impl Fn(u32) -> u32) {
    let output = run(threads, &format!("{body} st.global.u32 [%to], %r0;")).output;
    assert_eq!(
        output[..threads as usize],
        (0..threads).map(expected).collect::<Vec<_>>(),
        "{body}"
    );
}
