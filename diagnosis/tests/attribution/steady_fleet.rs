//! A small fleet with steady work and no failure, into which a test writes its own story.

use fleet_diagnosis::Report;

use crate::analyze::analyze;
use crate::seeded::bursty::iso_time;

pub const MINUTE: u64 = 60;
pub const HOUR: u64 = 60 * MINUTE;
pub const DAY: u64 = 24 * HOUR;
pub const DAYS: u64 = 30;
pub const NODES: u64 = 12;
pub const USERS: u64 = 8;

#[derive(Clone)]
pub struct Row {
    pub id: String,
    pub job: String,
    pub user: String,
    pub node: String,
    pub gpus: u32,
    pub start: u64,
    pub length: u64,
    pub state: &'static str,
    pub failed_node: &'static str,
}

/// Every user runs for half an hour a day on every node, one after another, and always passes.
pub struct Fleet(pub Vec<Row>);

impl Fleet {
    pub fn new() -> Self {
        let mut fleet = Self(Vec::new());
        for day in 0..DAYS {
            for node in 0..NODES {
                for user in 0..USERS {
                    let turn = (user + node) % USERS;
                    let start = day * DAY + 3 * turn * HOUR;
                    fleet.add(user, &format!("n{node}"), start, "COMPLETED");
                }
            }
        }
        fleet
    }

    pub fn add(&mut self, user: u64, node: &str, start: u64, state: &'static str) -> &mut Row {
        self.0.push(Row {
            id: self.0.len().to_string(),
            job: format!("job{user}"),
            user: format!("u{user}"),
            node: node.into(),
            gpus: 1,
            start,
            length: 30 * MINUTE,
            state,
            failed_node: "",
        });
        self.0.last_mut().unwrap()
    }

    /// Changes the runs that a node started on these days.
    pub fn change(
        mut self,
        node: &str,
        days: std::ops::Range<u64>,
        change: impl Fn(&mut Row),
    ) -> Self {
        let is_chosen = |row: &&mut Row| row.node == node && days.contains(&(row.start / DAY));
        self.0.iter_mut().filter(is_chosen).for_each(change);
        self
    }

    pub fn report(&self) -> Report {
        analyze(&self.csv(true))
    }

    pub fn report_without_ends(&self) -> Report {
        analyze(&self.csv(false))
    }

    fn csv(&self, has_ends: bool) -> String {
        let mut text = String::from("run,job,user,node,gpus,start,end,state,failed_node\n");
        for row in &self.0 {
            let Row {
                id,
                job,
                user,
                node,
                gpus,
                state,
                failed_node,
                ..
            } = row;
            let start = iso_time(row.start);
            let end = has_ends.then(|| iso_time(row.start + row.length));
            let end = end.unwrap_or_default();
            text += &format!(
                "{id},{job},{user},\"{node}\",{gpus},{start},{end},{state},{failed_node}\n"
            );
        }
        text
    }
}

pub fn fails(row: &mut Row) {
    row.state = "FAILED";
}
