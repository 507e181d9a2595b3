//! The soak test: five real servers take steady writes under random faults. They must end with no
//! record lost, repeated or reordered, and with no growth in memory, open files or threads.
//!
//! `federation` starts the servers, `writers` appends, `faults` breaks things and `levels` samples
//! the resources. `ending` then waits for the queues to drain, and has `audit` check each copy.
//!
//! `TIDEPOST_SOAK` is the test's length, such as `20m`. Only a run of 15 minutes or more is judged
//! for growth. `TIDEPOST_SEED` repeats a run's choices, though not its timing.

mod audit;
mod ending;
mod faults;
mod federation;
mod levels;
mod writers;

use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use fastrand::Rng;
use jiff::SignedDuration;

use self::faults::Faults;
use self::federation::{Federation, SPARED};
use self::levels::Levels;
use self::writers::Writers;

const DEFAULT_LENGTH: Duration = Duration::from_secs(60);
/// In a shorter run the store's caches are still filling, so its levels are not judged, and no
/// process is spared.
const LONG_ENOUGH: Duration = Duration::from_secs(15 * 60);
const TICK: Duration = Duration::from_millis(50);

fn length() -> Duration {
    let parse = |text: &str| text.parse::<SignedDuration>().ok()?.try_into().ok();
    env::var("TIDEPOST_SOAK")
        .map_or(DEFAULT_LENGTH, |text| parse(&text).expect("TIDEPOST_SOAK is a time, such as 20m"))
}

fn seed() -> u64 {
    let fresh = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_nanos().into();
    env::var("TIDEPOST_SEED").map_or(fresh, |text| text.parse().expect("TIDEPOST_SEED is a number"))
}

#[test]
#[ignore = "takes a minute, or as long as TIDEPOST_SOAK says"]
fn five_servers_under_random_faults_lose_repeat_and_reorder_nothing() {
    let (length, seed) = (length(), seed());
    println!("TIDEPOST_SEED={seed} TIDEPOST_SOAK={}s", length.as_secs());
    let spared = if length >= LONG_ENOUGH { &SPARED[..] } else { &[] };
    let (mut rng, mut federation) = (Rng::with_seed(seed), Federation::start());

    let writers = Writers::start(&federation, &mut rng);
    let (mut faults, mut levels, began) =
        (Faults::new(rng.fork(), spared), Levels::default(), Instant::now());
    while (began.elapsed() < length || !faults.has_made_each_kind()) && !writers.has_one_failed() {
        federation.assert_alive();
        levels.sample(&federation, began.elapsed());
        faults.step(&mut federation);
        thread::sleep(TICK);
    }
    faults.mend_all(&mut federation);
    println!("{faults}\n{levels}");

    let ledgers = writers.finish();
    ending::wait_until_drained(&mut federation);
    ending::check_every_copy(&mut federation, &ledgers);
    assert_eq!(levels.growth(spared), [""; 0]);
}
