//! How ranks find each other, and what they say when they cannot.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use gradwire::comm::{Algorithm, Communicator, Reduction, UniqueId};

use super::{Hosts, Job, TWO_EACH, as_rank, join, own_rank, say, within};
use crate::config;

fn setting(name: &str) -> String {
    std::env::var(name).unwrap()
}

fn say_sum(comm: &mut Communicator, own: u32) {
    let mut sum = [own];
    comm.all_reduce(&mut sum, Reduction::Sum).unwrap();
    say("sum", format_args!("{} on {}", sum[0], comm.hosts()));
}

/// Waits until alpha has a listening socket whose address holds this text.
#[track_caller]
fn await_listener(hosts: &Hosts, address: &str) {
    let start = Instant::now();
    while !hosts.ask("on alpha ss -Hltxn").contains(address) {
        assert!(start.elapsed() < super::PATIENCE, "nothing listens at {address}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// One rank of two, with torchrun's variables.
fn one_of_two(rank: usize, settings: &str) -> String {
    let host = ["alpha", "beta"][rank];
    format!("on {host} env RANK={rank} WORLD_SIZE=2 MASTER_ADDR=alpha MASTER_PORT=1 {settings}")
}

#[test]
fn an_id_brings_hosts_together() {
    as_rank(|| {
        let Ok(id) = std::env::var("ID") else {
            return say("id", UniqueId::generate_for_hosts().unwrap());
        };
        let (id, rank) = (id.parse().unwrap(), setting("PLACE").parse().unwrap());
        say_sum(&mut Communicator::join(&id, rank, 3, &config(Algorithm::Auto)).unwrap(), 2);
    });
    let hosts = Hosts::new();
    for (maker, venue, places, sum) in [
        ("on alpha", "@10.77.0.1:29700", ["alpha", "beta", "alpha"], "6 on 2"),
        (
            "on alpha env GRADWIRE_RENDEZVOUS=beta:7000",
            "@beta:7000",
            ["beta", "alpha", "alpha"],
            "6 on 2",
        ),
        ("on beta", "@10.77.0.2:29700", ["beta"; 3], "6 on 1"),
    ] {
        let id = hosts.start([maker.into()]).hear("id", 1).remove(0);
        assert_eq!(&id[32..], venue);
        let rank = |(rank, host)| format!("on {host} env ID={id} PLACE={rank}");
        let mut job = hosts.start(places.iter().enumerate().map(rank));
        assert_eq!(job.hear("sum", 3), [sum; 3]);
        job.finish(3);
    }
    hosts.assert_nothing_is_left();
}

#[test]
fn slurms_first_host_is_the_venue_unless_another_is_named() {
    as_rank(|| say_sum(&mut join(), 1));
    let hosts = Hosts::new();
    hosts.ask("on alpha ip address add fd77::1/64 dev eth0 nodad");
    hosts.ask("on beta ip address add fd77::2/64 dev eth0 nodad");
    for settings in [
        "SLURM_STEP_NODELIST=alpha,beta",
        "SLURM_STEP_NODELIST=10.77.0.[1-2]",
        "SLURM_STEP_NODELIST=beta,alpha GRADWIRE_RENDEZVOUS=[fd77::1]:4000",
    ] {
        let mut job = hosts.start(TWO_EACH.iter().enumerate().map(|(rank, host)| {
            format!("on {host} env SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=4 {settings}")
        }));
        assert_eq!(job.hear("sum", 4), ["4 on 2"; 4]);
        job.finish(4);
    }
}

#[test]
fn ranks_on_one_host_open_no_port() {
    as_rank(|| say_sum(&mut join(), 1));
    let hosts = Hosts::new();
    let rank = |rank| {
        format!("on alpha env RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=alpha")
    };
    let mut first = hosts.start([rank(0)]);
    await_listener(&hosts, "@gradwire");
    assert_eq!(hosts.ask("on alpha ss -Hatn"), "");
    hosts.start([rank(1)]).finish(1);
    assert_eq!(first.hear("sum", 1), ["2 on 1"]);
    // Not even one that has been closed.
    assert_eq!(hosts.ask("on alpha ss -Hatn"), "");
}

#[test]
fn two_jobs_pass_a_taken_port_and_strays_and_keep_apart() {
    as_rank(|| match setting("PART").as_str() {
        "squatter" => {
            let _silent = TcpListener::bind("0.0.0.0:29700").unwrap();
            let talkative = TcpListener::bind("0.0.0.0:29701").unwrap();
            say("listening", "");
            talkative.incoming().flatten().for_each(|mut it| drop(it.write_all(b"220 hello\r\n")));
        }
        "stray" => {
            let header = |topic: u64, len| [u64::from_le_bytes(*b"gradwire"), topic, 1, 0, 0, len];
            let [empty, endless, failure] = [header(1, 0), header(1, u64::MAX), header(2, 0)]
                .map(|words| words.map(u64::to_le_bytes).concat());
            let sayings =
                [&b""[..], b"GET / HTTP/1.0\r\n\r\n", b"grad", &empty, &endless, &failure];
            let _open = sayings.map(|bytes| {
                let mut stream = TcpStream::connect("alpha:29702").unwrap();
                stream.write_all(bytes).unwrap();
                stream
            });
            drop(TcpStream::connect("alpha:29702").unwrap());
            say("strayed", "");
            std::thread::sleep(super::PATIENCE);
        }
        _ => say_sum(&mut join(), setting("MASTER_PORT").parse().unwrap()),
    });
    let hosts = Hosts::new();
    let mut squatter = hosts.start(["on alpha env PART=squatter".into()]);
    squatter.hear("listening", 1);
    let start =
        |rank, job| hosts.start([one_of_two(rank, &format!("PART=rank MASTER_PORT={job}"))]);
    let mut first = start(0, 10);
    await_listener(&hosts, ":29702");
    let mut second = start(0, 200);
    await_listener(&hosts, ":29703");
    let mut stray = hosts.start(["on beta env PART=stray".into()]);
    stray.hear("strayed", 1);
    // This rank must pass the first job, which has a place free for its number.
    assert_eq!(start(1, 200).hear("sum", 1), ["400 on 2"]);
    assert_eq!(second.hear("sum", 1), ["400 on 2"]);
    assert_eq!(start(1, 10).hear("sum", 1), ["20 on 2"]);
    assert_eq!(first.hear("sum", 1), ["20 on 2"]);
}

fn say_refusal() {
    let timeout = std::env::var("SECONDS_TO_WAIT").map_or(60, |it| it.parse().unwrap());
    say("error", Communicator::from_launcher(&within(timeout)).unwrap_err());
}

#[track_caller]
fn assert_refused(mut job: Job, ranks: usize, words: &[&str]) {
    for error in job.hear("error", ranks) {
        assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not in {error:?}");
    }
}

#[test]
fn a_venue_that_cannot_be_reached_is_explained() {
    as_rank(say_refusal);
    let hosts = Hosts::new();
    let cases = [
        ("MASTER_ADDR=beta", "on beta, that is the loopback address 127.0.1.1"),
        ("MASTER_ADDR=alpha", "10.77.0.1:29700: Connection refused"),
        ("MASTER_ADDR=nowhere.invalid", "nowhere.invalid does not resolve"),
        ("MASTER_ADDR=", "torchrun does not name rank 0's"),
        ("GRADWIRE_RENDEZVOUS=alpha:port", "HOST:PORT"),
    ];
    let start = |settings| hosts.start([one_of_two(1, &format!("SECONDS_TO_WAIT=1 {settings}"))]);
    for (job, words) in cases.map(|(settings, words)| (start(settings), words)) {
        assert_refused(job, 1, &[words, "GRADWIRE_RENDEZVOUS"]);
    }
}

#[test]
fn a_rank_that_never_comes_is_named_on_every_host() {
    as_rank(say_refusal);
    let hosts = Hosts::new();
    let first = hosts.start([one_of_two(0, "WORLD_SIZE=3")]);
    await_listener(&hosts, ":29700");
    let second = hosts.start([one_of_two(1, "WORLD_SIZE=3 SECONDS_TO_WAIT=2")]);
    for job in [first, second] {
        assert_refused(job, 1, &["timed out after 2s waiting for rank 2 to join"]);
    }
    hosts.assert_nothing_is_left();
}

#[test]
fn a_rank_that_never_starts_mpi_ends_the_others_at_the_timeout() {
    as_rank(|| match own_rank() {
        1 => std::thread::sleep(super::PATIENCE),
        _ => {
            say_refusal();
            std::process::exit(1);
        }
    });
    let hosts = Hosts::new();
    let mut job = hosts.mpirun("1,1 env SECONDS_TO_WAIT=1");
    assert!(!job.end());
    assert_refused(job, 1, &["timed out after 1s", "start MPI"]);
    hosts.assert_nothing_is_left();
}

#[test]
fn ranks_that_do_not_fit_are_refused_on_every_host() {
    as_rank(say_refusal);
    let hosts = Hosts::new();
    let sizes = hosts.start([one_of_two(0, ""), one_of_two(1, "WORLD_SIZE=3")]);
    let twice = hosts.start([0, 1, 1].map(|rank| one_of_two(rank, "WORLD_SIZE=3 MASTER_PORT=2")));
    assert_refused(sizes, 2, &["rank 1 joined a group of 3, but rank 0 made one of 2"]);
    assert_refused(twice, 3, &["rank 1 joined twice"]);
}
