//! A user's first program: it maps a list on the model, and reads it back as the peer.

use std::time::{Duration, Instant};

use mlx5_umr::map::{Buffer, Direction, Error, Mapper, MapperConfig, Scatter};
use mlx5_umr::umr::Loopback;

fn main() -> Result<(), Error> {
    let nic = mlx5_umr::open("sim")?;
    let mut mapper = Mapper::new(&nic, &MapperConfig::default())?;
    let mut buffer = Buffer::new(&nic, 19)?;
    buffer.bytes_mut().unwrap().copy_from_slice(b"key... one... under");
    let mut list = Scatter::new();
    list.push_ranges(buffer, [14..19, 6..10, 13..14, 0..3])?;

    let mapping = mapper.map(list, Direction::PeerReads)?;
    let window = mapper.wait(&mapping, Instant::now() + Duration::from_secs(60))?;
    let mut read = [0; 13];
    Loopback::new(&nic, 64)?.read(window.key, window.addr, &mut read)?;
    assert_eq!(&read, b"under one key");
    Ok(())
}
