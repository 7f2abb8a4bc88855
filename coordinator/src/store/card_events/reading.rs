//! The SQL that reads cards' histories.
//!
//! The table grows with every run and is kept for ever, so what is asked of one card or one node
//! goes through an index. In the statements, kind 1 is a sighting, 2 a pass, 3 a fault, 6 a
//! measurement, 7 a removal and 8 a new baseline.

use std::collections::{BTreeSet, HashMap};

use fleet_diagnosis::{Evidence, WantedBaseline, baseline_id, baselines_wanted};
use fleet_proto::ids::{self, DeviceId};
use fleet_proto::{Baseline, CardEvent, Run};
use prost::Message;
use sqlx::{AssertSqlSafe, query_as, query_scalar};
use tokio_stream::StreamExt;

use crate::store::writer::searchable;
use crate::store::{Result, Store};

/// One statement finds the baselines of this many cards.
const BASELINES_AT_A_TIME: usize = 64;
/// So many cards are enough to show that a name fits more than one.
const MOST_CARDS_NAMED: usize = 100;

/// For each row of `wanted`, the last measurement under its conditions that another run than `$1`
/// stored before row number `bound`, unless a new baseline was asked for in between.
///
/// Runs need not end in the order of their numbers, so this goes by the order of the rows. Those are
/// never changed, so the answer for a run stays the same for ever.
const BASELINES_OF_WANTED: &str = "
    SELECT place, (
        SELECT event FROM card_events
        WHERE uuid = bounded.uuid AND kind = 6 AND said = bounded.said AND run_id <> $1
        AND number < bounded.bound AND number > (
            SELECT COALESCE(MAX(number), 0) FROM card_events
            WHERE uuid = bounded.uuid AND kind = 8 AND number < bounded.bound)
        ORDER BY number DESC LIMIT 1)
    FROM bounded";
/// A run that has ended is bound by the card's own row. Without one, it had no baseline.
const BOUND_OF_ENDED_RUN: &str = "(
    SELECT number FROM card_events WHERE uuid = wanted.uuid AND kind = 6 AND run_id = $1
    ORDER BY number DESC LIMIT 1)";

/// The statement for so many baselines. It takes their UUIDs and ids as `$2`, `$3` and so on.
fn baselines_statement(rows: usize, run: &Run) -> String {
    let row = |position: usize| {
        let uuid = 2 * position + 2;
        format!("(CAST({position} AS BIGINT), ${uuid}, ${})", uuid + 1)
    };
    let rows: Vec<_> = (0..rows).map(row).collect();
    let bound = match run.ended_unix_ms {
        Some(_) => BOUND_OF_ENDED_RUN.into(),
        None => i64::MAX.to_string(),
    };
    format!(
        "WITH wanted (place, uuid, said) AS (VALUES {}),
        bounded AS MATERIALIZED (SELECT place, uuid, said, {bound} AS bound FROM wanted)
        {BASELINES_OF_WANTED}",
        rows.join(",")
    )
}

impl Store {
    /// The events that `analyze` weighs, of all cards and oldest first.
    ///
    /// Each run adds a measurement and a pass for every card. So this has no measurements, and only
    /// the last pass of a card that has never had a fault.
    pub async fn card_events(&self) -> Result<Vec<CardEvent>> {
        let weighed = "SELECT event FROM card_events WHERE number IN (
                SELECT number FROM card_events WHERE kind NOT IN (2, 6)
                UNION ALL SELECT MAX(number) FROM card_events WHERE kind = 2 GROUP BY uuid
                UNION ALL SELECT number FROM card_events
                    WHERE kind = 2 AND uuid IN (SELECT uuid FROM card_events WHERE kind = 3))
            ORDER BY at_ms, number";
        self.messages(query_scalar(weighed)).await
    }

    /// The events of one card or port, oldest first, with its last `measurements` measurements.
    pub async fn events_of_card(&self, uuid: &str, measurements: u32) -> Result<Vec<CardEvent>> {
        let others =
            "SELECT event FROM card_events WHERE uuid = $1 AND kind <> 6 ORDER BY at_ms, number";
        let others = query_scalar(others).bind(searchable(uuid));
        let mut events: Vec<CardEvent> = self.messages(others).await?;

        let newest = "SELECT device, at_ms, run_id, event FROM card_events
            WHERE uuid = $1 AND kind = 6 ORDER BY number DESC LIMIT $2";
        let newest = query_as::<_, (String, i64, i64, Vec<u8>)>(newest)
            .bind(searchable(uuid))
            .bind(i64::from(measurements));
        for (device, at_ms, run, bytes) in newest.fetch_all(&self.pool).await?.into_iter().rev() {
            events.push(CardEvent {
                uuid: uuid.into(),
                device,
                unix_ms: at_ms as u64,
                run: run as u64,
                ..CardEvent::decode(bytes.as_slice())?
            });
        }
        events.sort_by_key(|event| event.unix_ms);
        Ok(events)
    }

    /// The sightings and the removals of cards on one node, oldest first.
    pub async fn placements_on(&self, node: &str) -> Result<Vec<CardEvent>> {
        // A range of ids would depend on the database's collation, so each id is named.
        let ids: Vec<_> = (0..ids::MAX_CARDS)
            .map(|index| format!("$1 || '/gpu{index}'"))
            .collect();
        let statement = format!(
            "SELECT event FROM card_events WHERE device IN ({}) AND kind IN (1, 7) ORDER BY number",
            ids.join(",")
        );
        let of_node = query_scalar(AssertSqlSafe(statement)).bind(searchable(node));
        self.messages(of_node).await
    }

    /// The sightings of the cards that a device id, a UUID or its start, or a serial may mean.
    pub async fn sightings_of_cards_named(&self, name: &str) -> Result<Vec<CardEvent>> {
        let last_with_id = "SELECT uuid FROM card_events WHERE device = $1 AND kind = 1
            ORDER BY number DESC LIMIT 1";
        let last_with_id = query_scalar(last_with_id).bind(searchable(name));
        let mut uuids: Vec<String> = last_with_id.fetch_all(&self.pool).await?;

        let digits = name.to_lowercase();
        let start = searchable(&format!("GPU-{}", digits.trim_start_matches("gpu-")));
        let starting_so =
            "SELECT DISTINCT uuid FROM card_events WHERE uuid >= $1 AND uuid < $2 LIMIT $3";
        let starting_so = query_scalar::<_, String>(starting_so)
            .bind(start.clone())
            .bind(start + "z")
            .bind(MOST_CARDS_NAMED as i64);
        uuids.extend(starting_so.fetch_all(&self.pool).await?);
        if uuids.is_empty() && !name.contains('/') {
            uuids.extend(self.cards_with_serial(name).await?);
        }

        let mut sightings = Vec::new();
        for uuid in uuids {
            let of_card =
                "SELECT event FROM card_events WHERE uuid = $1 AND kind = 1 ORDER BY number";
            sightings.extend(
                self.messages::<CardEvent>(query_scalar(of_card).bind(uuid))
                    .await?,
            );
        }
        Ok(sightings)
    }

    /// No column has the serial, so this goes through the sightings of all cards, one at a time.
    async fn cards_with_serial(&self, serial: &str) -> Result<BTreeSet<String>> {
        let sightings = "SELECT event FROM card_events
            WHERE number IN (SELECT number FROM card_events WHERE kind = 1)";
        let mut rows = query_scalar::<_, Vec<u8>>(sightings).fetch(&self.pool);
        let mut uuids = BTreeSet::new();
        while let Some(bytes) = rows.try_next().await? {
            let event = CardEvent::decode(bytes.as_slice())?;
            if event.gpu.is_some_and(|gpu| gpu.serial == serial) && uuids.len() < MOST_CARDS_NAMED {
                uuids.insert(searchable(&event.uuid));
            }
        }
        Ok(uuids)
    }

    /// Gives the evidence of a burn-in the baselines that its cards are judged against.
    pub async fn add_baselines(&self, run: &Run, evidence: &mut Evidence) -> Result<()> {
        if let Some(spec) = run.burn_in() {
            let wanted = baselines_wanted(spec, evidence);
            evidence.baselines = self.baselines(run, &wanted).await?;
        }
        Ok(())
    }

    pub(super) async fn baselines(
        &self,
        run: &Run,
        wanted: &[WantedBaseline],
    ) -> Result<HashMap<DeviceId, Baseline>> {
        let mut baselines = HashMap::new();
        for cards in wanted.chunks(BASELINES_AT_A_TIME) {
            let statement = baselines_statement(cards.len(), run);
            let mut query =
                query_as::<_, (i64, Option<Vec<u8>>)>(AssertSqlSafe(statement)).bind(run.id as i64);
            for card in cards {
                query = query
                    .bind(searchable(&card.uuid))
                    .bind(baseline_id(card.conditions));
            }
            for (position, bytes) in query.fetch_all(&self.pool).await? {
                let event = CardEvent::decode(bytes.unwrap_or_default().as_slice())?;
                if let Some(baseline) = event.measurement.and_then(|measured| measured.baseline)
                    && let Some(card) = cards.get(position as usize)
                {
                    baselines.insert(card.device.clone(), baseline);
                }
            }
        }
        Ok(baselines)
    }
}
