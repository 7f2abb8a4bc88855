//! Plays a world's submissions in the order of time, and records the runs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;

use super::chance::Draw;
use super::job::{Job, Run, RunId, State};
use super::placement::Scheduler;
use super::time::{END, HOUR, MINUTE, Period, Seconds};
use super::workload::Session;
use super::world::World;

const FIRST_JOB_NUMBER: usize = 1000;
/// The time between the starts of two tasks of an array.
const TASK_INTERVAL: Period = 1..MINUTE;

/// What a user does when a job has ended.
struct Reaction {
    submits_again: f64,
    after: Period,
    /// The chance that the next job is offered the node that the last one freed.
    same_node: f64,
}

const AFTER_A_FAILURE: Reaction = Reaction {
    submits_again: 0.92,
    after: 5..15 * MINUTE,
    same_node: 0.9,
};
const OTHERWISE: Reaction = Reaction {
    submits_again: 0.78,
    after: MINUTE..2 * HOUR,
    same_node: 0.4,
};

enum Event {
    /// A user submits the session's program.
    Submit(Session),
    /// The booking of this number falls due.
    Booked(usize),
    /// A job reaches the scheduler. The session, if any, waits for its end.
    Schedule {
        id: RunId,
        job: Job,
        session: Option<Session>,
    },
}

struct Simulation<'a> {
    world: &'a World,
    scheduler: Scheduler<'a>,
    random: Rng,
    /// When each event is due, and its place in `events`.
    agenda: BinaryHeap<Reverse<(Seconds, usize)>>,
    events: Vec<Option<Event>>,
    /// The bug that each user is chasing.
    bugs: Vec<Option<State>>,
    next_job_number: usize,
    runs: Vec<Run>,
}

/// The runs that started before the table was saved, in the order of their starts.
pub fn simulate(world: &World) -> Vec<Run> {
    let mut simulation = Simulation {
        world,
        scheduler: Scheduler::new(world),
        random: Rng::with_seed(world.luck),
        agenda: BinaryHeap::new(),
        events: Vec::new(),
        bugs: vec![None; world.users.len()],
        next_job_number: FIRST_JOB_NUMBER,
        runs: Vec::new(),
    };
    for session in &world.sessions {
        simulation.plan(session.start, Event::Submit(session.clone()));
    }
    for (number, booking) in world.bookings.iter().enumerate() {
        simulation.plan(booking.at, Event::Booked(number));
    }
    simulation.play();
    let mut runs = simulation.runs;
    runs.retain(|run| run.allocation.start < END);
    runs.sort_by_key(|run| run.allocation.start);
    runs
}

impl Simulation<'_> {
    fn plan(&mut self, at: Seconds, event: Event) {
        if at < END {
            self.agenda.push(Reverse((at, self.events.len())));
            self.events.push(Some(event));
        }
    }

    fn play(&mut self) {
        while let Some(Reverse((now, number))) = self.agenda.pop() {
            match self.events[number].take() {
                Some(Event::Submit(session)) => self.submit(now, session),
                Some(Event::Booked(booking)) => {
                    self.enqueue(now, self.world.bookings[booking].jobs.clone(), None);
                }
                Some(Event::Schedule { id, job, session }) => self.run(now, id, &job, session),
                None => {}
            }
        }
    }

    fn submit(&mut self, now: Seconds, mut session: Session) {
        let user = &self.world.users[session.user];
        let bug = user.next_bug(&mut session.random, self.bugs[session.user]);
        self.bugs[session.user] = bug;
        let jobs = user.submission(&mut session, bug);
        self.enqueue(now, jobs, Some(session));
    }

    /// Gives the jobs one number and sends them to the scheduler. The session waits for the last.
    fn enqueue(&mut self, now: Seconds, jobs: Vec<Job>, mut session: Option<Session>) {
        let number = self.next_job_number;
        self.next_job_number += 1;
        let tasks = jobs.len();
        let interval = self.random.mostly_short(TASK_INTERVAL);
        for (task, job) in jobs.into_iter().enumerate() {
            let id = RunId {
                number,
                task: (tasks > 1).then_some(task),
            };
            let session = session.take_if(|_| task + 1 == tasks);
            let due = now + task as Seconds * interval;
            self.plan(due, Event::Schedule { id, job, session });
        }
    }

    /// Places a job. Every fault is known beforehand, so its end is settled at once.
    fn run(&mut self, now: Seconds, id: RunId, job: &Job, session: Option<Session>) {
        let allocation = self.scheduler.place(job, now);
        let ending = self.world.faults.ending(&mut self.random, job, &allocation);
        let end = allocation.start + ending.fate.after;
        self.scheduler.hold(&allocation, end);
        let run = Run {
            id,
            user: job.user,
            name: job.name,
            allocation,
            end,
            state: ending.fate.state,
            ended_by: ending.fault.filter(|_| !job.own_fate.state.is_failure()),
        };
        if let Some(session) = session {
            self.react(session, &run);
        }
        self.runs.push(run);
    }

    fn react(&mut self, mut session: Session, run: &Run) {
        let reaction = if run.state.is_failure() {
            AFTER_A_FAILURE
        } else {
            OTHERWISE
        };
        let random = &mut session.random;
        if random.happens(reaction.submits_again) {
            let due = run.end + random.mostly_short(reaction.after);
            let stays = random.happens(reaction.same_node);
            session.last_node = stays.then_some(run.allocation.nodes[0]);
            self.plan(due, Event::Submit(session));
        }
    }
}
