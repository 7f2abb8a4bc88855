//! Follows one port's link from reading to reading, and says when it is worth reporting.
//!
//! It has no I/O and no clock. Times count from any fixed moment.

use std::time::Duration;

use fleet_platform::link_state::{LinkReading, LinkState};

/// A port that loses its link on this many occasions within [`Pace::flap_window`] is flapping. One
/// restart of a switch can cause two.
const FLAPS_TO_REPORT: usize = 3;

/// The times that the watch goes by. All follow from the one that a site can set.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    /// A port is reported once it has been down or gone for this long. It is 4 minutes by default.
    pub port_down: Duration,
}

impl Pace {
    /// Between two readings: 5 s by default.
    pub(super) fn poll(self) -> Duration {
        self.port_down / 48
    }

    /// A link that is being brought up comes and goes for this long: 25 s by default. So losses
    /// within it are one occasion.
    fn settling(self) -> Duration {
        5 * self.poll()
    }

    /// An hour by default.
    fn flap_window(self) -> Duration {
        15 * self.port_down
    }

    /// The least time between two reports that one port flaps: 16 minutes by default.
    pub(super) fn pause(self) -> Duration {
        4 * self.port_down
    }
}

/// What is worth reporting of a port.
#[derive(Debug, PartialEq)]
pub(super) enum Trouble {
    /// It has lost its link so many times since then, and got it back.
    Flapping {
        since: Duration,
        losses: u64,
    },
    StayedDown {
        since: Duration,
    },
    Vanished {
        since: Duration,
    },
}

#[derive(Clone, Copy, Default)]
enum Phase {
    /// It has not had a link since the watch began, or since it was last set up.
    #[default]
    Unused,
    /// It first had a link at that time.
    Settling(Duration),
    /// It has worked, and has been in this state since that time.
    Watched(LinkState, Duration),
}

/// One occasion on which a link was lost, perhaps several times over.
struct Flap {
    at: Duration,
    losses: u64,
}

/// What is remembered of one port.
#[derive(Default)]
pub(super) struct Tracker {
    phase: Phase,
    last: Option<LinkReading>,
    /// How often it has got a link, and has been without it once it should have settled.
    false_starts: usize,
    /// Oldest first.
    flaps: Vec<Flap>,
    /// Whether its present state has been reported.
    is_reported: bool,
    /// Its flapping is not reported again before this time.
    paused_until: Duration,
}

impl Tracker {
    /// Whether the port has worked, so that it would be missed.
    pub(super) fn is_watching(&self) -> bool {
        matches!(self.phase, Phase::Watched(..))
    }

    /// Takes in a reading from the time `now`.
    pub(super) fn observe(
        &mut self,
        reading: LinkReading,
        now: Duration,
        pace: Pace,
    ) -> Option<Trouble> {
        let mut last = self.last.take();
        if last.as_ref().is_some_and(|last| was_set_up(last, &reading)) {
            *self = Self::default();
            last = None;
        }
        let state = reading.state;
        let losses = last.map_or(0, |last| losses_between(&last, &reading));
        self.last = Some(reading);

        match self.phase {
            // A port that has flapped ever since the boot may never be seen to settle.
            Phase::Unused if state == LinkState::Up && self.false_starts >= FLAPS_TO_REPORT => {
                self.phase = Phase::Watched(state, now);
            }
            Phase::Unused if state == LinkState::Up => self.phase = Phase::Settling(now),
            Phase::Settling(since) if now >= since + pace.settling() => {
                self.false_starts += usize::from(state != LinkState::Up);
                self.phase = match state {
                    LinkState::Up => Phase::Watched(state, now),
                    _ => Phase::Unused,
                };
            }
            Phase::Unused | Phase::Settling(_) => {}
            Phase::Watched(before, since) => {
                let since = if state == before { since } else { now };
                self.is_reported &= state == before;
                self.phase = Phase::Watched(state, since);
                self.note_losses(losses, now, pace);
                return self.trouble(state, since, now, pace);
            }
        }
        None
    }

    fn note_losses(&mut self, losses: u64, now: Duration, pace: Pace) {
        self.flaps.retain(|flap| now < flap.at + pace.flap_window());
        match self.flaps.last_mut() {
            Some(flap) if now < flap.at + pace.settling() => {
                flap.losses = flap.losses.saturating_add(losses);
            }
            _ if losses > 0 => self.flaps.push(Flap { at: now, losses }),
            _ => {}
        }
    }

    fn trouble(
        &mut self,
        state: LinkState,
        since: Duration,
        now: Duration,
        pace: Pace,
    ) -> Option<Trouble> {
        if state == LinkState::Up {
            return self.flapping(now, pace);
        }
        if now < since + pace.port_down || self.is_reported {
            return None;
        }
        self.is_reported = true;
        match state {
            LinkState::Down => Some(Trouble::StayedDown { since }),
            LinkState::Gone => Some(Trouble::Vanished { since }),
            // An adapter that dies loses its driver only moments before it leaves the bus.
            _ => {
                *self = Self::default();
                None
            }
        }
    }

    fn flapping(&mut self, now: Duration, pace: Pace) -> Option<Trouble> {
        if self.flaps.len() < FLAPS_TO_REPORT || now < self.paused_until {
            return None;
        }
        self.paused_until = now + pace.pause();
        let flaps = std::mem::take(&mut self.flaps);
        let losses = flaps.iter().map(|flap| flap.losses);
        Some(Trouble::Flapping {
            since: flaps.first()?.at,
            losses: losses.fold(0, u64::saturating_add),
        })
    }
}

/// Whether someone has switched the port off, set it up anew or loaded its driver again.
fn was_set_up(last: &LinkReading, now: &LinkReading) -> bool {
    let is_listed =
        |reading: &LinkReading| matches!(reading.state, LinkState::Up | LinkState::Down);
    let was_cleared = now
        .losses
        .zip(last.losses)
        .is_some_and(|(now, last)| now < last);
    let has_changed = !is_listed(last) || last.setup != now.setup || was_cleared;
    now.state == LinkState::SwitchedOff || (is_listed(now) && has_changed)
}

/// The counter also shows the losses that began and ended between two readings.
fn losses_between(last: &LinkReading, now: &LinkReading) -> u64 {
    match last.losses.zip(now.losses) {
        Some((last, now)) if now > last => now - last,
        _ => u64::from(last.state == LinkState::Up && now.state == LinkState::Down),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACE: Pace = Pace {
        port_down: Duration::from_secs(240),
    };

    /// What is reported of a story, each of whose words is a state with the seconds that it lasts.
    /// `blip:N` is N losses between two readings, `mtu` a new MTU, and `reload` a new counter.
    fn reported(story: &str) -> Vec<Trouble> {
        let mut tracker = Tracker::default();
        let mut reading = LinkReading {
            state: LinkState::Down,
            losses: Some(5),
            setup: String::new(),
        };
        let mut now = Duration::ZERO;
        let mut troubles = Vec::new();
        for word in story.split_whitespace() {
            let (word, number) = word.split_once(':').unwrap_or((word, "0"));
            let number: u64 = number.parse().unwrap();
            let was_up = reading.state == LinkState::Up;
            let mut seconds = number;
            let mut losses = 0;
            match word {
                "up" => reading.state = LinkState::Up,
                "down" => reading.state = LinkState::Down,
                "off" => reading.state = LinkState::SwitchedOff,
                "unlisted" => reading.state = LinkState::Unlisted,
                "gone" => reading.state = LinkState::Gone,
                "mtu" => reading.setup.push('9'),
                "reload" => reading.losses = Some(0),
                "uncounted" => reading.losses = None,
                "blip" => (losses, seconds) = (number, 0),
                _ => panic!("{word}"),
            }
            losses += u64::from(was_up && reading.state != LinkState::Up);
            reading.losses = reading.losses.map(|before| before + losses);
            for _ in 0..seconds / PACE.poll().as_secs() {
                troubles.extend(tracker.observe(reading.clone(), now, PACE));
                now += PACE.poll();
            }
        }
        troubles
    }

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_link_that_is_lost_on_three_occasions_in_an_hour_flaps() {
        let flapping = |losses| {
            [Trouble::Flapping {
                since: MINUTE,
                losses,
            }]
        };
        let thrice = "down:25 up:60 ".repeat(3);
        assert_eq!(reported(&format!("up:60 {thrice}")), flapping(3));
        assert_eq!(reported(&format!("uncounted up:60 {thrice}")), flapping(3));
        assert_eq!(
            reported("up:60 blip:1 up:60 blip:4 up:60 blip:1 up:5"),
            flapping(6)
        );
        assert_eq!(
            reported("up:60 blip:1 up:60 blip:1 up:3600 blip:1 up:60"),
            []
        );
    }

    #[test]
    fn a_port_that_never_stops_flapping_is_reported_a_few_times_an_hour() {
        assert_eq!(reported(&"up:5 down:5 ".repeat(360)).len(), 4);
    }

    #[test]
    fn a_port_that_stays_down_or_gone_is_reported_once_each_time() {
        let since = MINUTE;
        assert_eq!(reported("up:60 down:235 up:60"), []);
        assert_eq!(reported("up:60 down:9000"), [Trouble::StayedDown { since }]);
        assert_eq!(reported("up:60 down:300 up:60 down:300").len(), 2);
        assert_eq!(reported("up:60 gone:9000"), [Trouble::Vanished { since }]);
        assert_eq!(
            reported("up:50 unlisted:10 gone:300"),
            [Trouble::Vanished { since }]
        );
    }

    #[test]
    fn what_sound_ports_go_through_is_not_reported() {
        for (what, story) in [
            ("an unused port", "down:9000 gone:9000".into()),
            ("a boot", "down:20 up:5 blip:2 up:5 down:5 up:9000".into()),
            ("an unused port at a boot", "up:10 down:9000".into()),
            (
                "a switch's restart",
                "up:60 down:200 up:5 blip:3 up:5 blip:1 up:9000".into(),
            ),
            ("an operator", "up:60 off:600 down:10 ".repeat(5)),
            (
                "an operator who unplugs it",
                "up:60 off:10 down:9000".into(),
            ),
            ("new MTUs", "up:60 mtu blip:1 ".repeat(5)),
            ("a pod", "up:60 unlisted:9000 down:10 ".repeat(5)),
            (
                "a driver's reload",
                "up:60 blip:2 up:60 blip:1 up:60 reload blip:1 up:60".into(),
            ),
            (
                "a reset of the firmware",
                "up:60 gone:60 down:10 ".repeat(5),
            ),
            (
                "an adapter that is taken out later",
                "up:60 unlisted:600 gone:600".into(),
            ),
        ] {
            let story: String = story;
            assert_eq!(reported(&story), [], "{what}");
        }
    }
}
