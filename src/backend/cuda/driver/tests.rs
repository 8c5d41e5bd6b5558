//! Work that a stream holds back reaches whoever needs it, and a graph stands only for the same work.

/// These need a GPU, or `scripts/simulate`.
mod gpu {
    use crate::Result;
    use crate::cuda::{Buffer, Device, Gpu, Stream};

    /// A `Gpu` that holds its work back, and a buffer for each of these numbers.
    fn holding<const N: usize>(numbers: [f32; N]) -> Result<(Gpu, [Buffer<f32>; N])> {
        let mut gpu = Gpu::new(&Device::open(0)?)?;
        let mut buffers = numbers.map(|_| gpu.device().zeros(1).unwrap());
        for (number, buffer) in numbers.into_iter().zip(&mut buffers) {
            gpu.stream().upload(&[number], buffer.view_mut())?;
        }
        gpu.stream().set_holding(true)?;
        Ok((gpu, buffers))
    }

    fn add(gpu: &mut Gpu, terms: &[&Buffer<f32>], sum: &mut Buffer<f32>) -> Result<()> {
        terms.iter().try_for_each(|term| gpu.add_to(term.view(), sum.view_mut()))
    }

    fn read(stream: &mut Stream, buffer: &Buffer<f32>) -> Result<f32> {
        let mut host = [f32::NAN];
        stream.download(buffer.view(), &mut host).map(|()| host[0])
    }

    #[test]
    fn a_run_that_is_longer_shorter_or_different_is_not_taken_for_a_known_one() -> Result<()> {
        let (mut gpu, [one, ten, mut sum]) = holding([1.0, 10.0, 0.0])?;
        let known = [&one; 4];
        let runs: [(&[_], f32); 6] = [
            (&known, 4.0),
            (&known, 8.0),
            (&[&one; 5], 13.0),
            (&[&one; 3], 16.0),
            (&[&one, &one, &ten, &one], 29.0),
            (&known, 33.0),
        ];
        for (terms, expected) in runs {
            add(&mut gpu, terms, &mut sum)?;
            assert_eq!(read(gpu.stream(), &sum)?, expected);
        }
        Ok(())
    }

    #[test]
    fn another_stream_a_drop_and_an_event_each_get_the_held_work() -> Result<()> {
        let (mut gpu, [one, ten, mut sum]) = holding([1.0, 10.0, 0.0])?;
        let mut other = gpu.device().stream()?;
        add(&mut gpu, &[&one; 3], &mut sum)?;
        assert_eq!(read(&mut other, &sum)?, 3.0);

        add(&mut gpu, &[&ten; 3], &mut sum)?;
        drop(ten);
        assert_eq!(read(gpu.stream(), &sum)?, 33.0);

        let [mut start, mut middle] = [gpu.device().event()?, gpu.device().event()?];
        for _ in 0..2 {
            gpu.stream().record(&mut start)?;
            add(&mut gpu, &[&one; 2], &mut sum)?;
            gpu.stream().record(&mut middle)?;
            add(&mut gpu, &[&one; 2], &mut sum)?;
            assert!(!middle.elapsed(&start)?.is_zero());
        }

        add(&mut gpu, &[&one; 3], &mut sum)?;
        drop(gpu);
        assert_eq!(read(&mut other, &sum)?, 44.0);
        Ok(())
    }
}
