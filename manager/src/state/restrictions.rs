//! The restrictions in force, with their ids and where they came from.

use ebbtide_proto::v1;
use ebbtide_scheduler::cluster::Event;
use ebbtide_scheduler::energy::Restriction;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::State;
use crate::journal::Kind;
use crate::store::{Document, Write};
use crate::wire;

pub const MAX_RESTRICTIONS: usize = 1000;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Book {
    last_id: u64,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    id: u64,
    restriction: Restriction,
    /// Its name in the watched folder.
    file: Option<String>,
}

impl Book {
    fn add(&mut self, restriction: Restriction, file: Option<&str>) {
        self.last_id += 1;
        self.entries.push(Entry { id: self.last_id, restriction, file: file.map(String::from) });
    }
}

impl State {
    pub fn restrict(&mut self, restriction: Restriction) -> Result<v1::RestrictResponse, Status> {
        if let Some(until) = restriction.until.filter(|&until| until <= self.now) {
            let message = format!("the restriction ends at {until}, which has passed");
            return Err(Status::invalid_argument(message));
        } else if self.restrictions().iter().filter(|it| it.file.is_empty()).count()
            >= MAX_RESTRICTIONS
        {
            let message = format!("there are {MAX_RESTRICTIONS} restrictions; lift some first");
            return Err(Status::resource_exhausted(message));
        }
        let warnings = self.out_of_reach(&restriction).into_iter().collect();
        self.announce(Kind::RestrictionAdded, format!("a new restriction: {restriction}"));
        self.restrictions.add(restriction, None);
        self.save_restrictions();
        Ok(v1::RestrictResponse { restriction: self.restrictions().pop(), warnings })
    }

    pub fn lift(&mut self, id: u64) -> Result<(), Status> {
        let entries = &mut self.restrictions.entries;
        let index = entries.iter().position(|entry| entry.id == id).ok_or_else(|| {
            Status::not_found(format!("there is no restriction {id}; list them to see their ids"))
        })?;
        if let Some(file) = &entries[index].file {
            return Err(Status::failed_precondition(format!(
                "restriction {id} comes from {file} in the watched folder; edit or remove that file"
            )));
        }
        let lifted = entries.remove(index).restriction;
        self.announce(Kind::RestrictionLifted, format!("a restriction was lifted: {lifted}"));
        self.save_restrictions();
        Ok(())
    }

    /// Makes `restrictions` the only ones from `file`.
    pub fn restrict_from_file(&mut self, file: &str, restrictions: Vec<Restriction>) {
        let is_from_it = |entry: &Entry| entry.file.as_deref() == Some(file);
        let book = &mut self.restrictions;
        let old = book.entries.iter().filter(|entry| is_from_it(entry));
        if old.map(|entry| &entry.restriction).eq(&restrictions) {
            return;
        }
        book.entries.retain(|entry| !is_from_it(entry));
        restrictions.into_iter().for_each(|restriction| book.add(restriction, Some(file)));
        self.save_restrictions();
    }

    /// Those that are not over.
    pub fn restrictions(&self) -> Vec<v1::Restriction> {
        let entries = self.restrictions.entries.iter();
        (entries.filter(|entry| !entry.restriction.is_over(self.now)))
            .map(|entry| v1::Restriction {
                id: entry.id,
                file: entry.file.clone().unwrap_or_default(),
                ..wire::restriction(&entry.restriction, self.now)
            })
            .collect()
    }

    pub(super) fn restrictions_out_of_reach(&self) -> impl Iterator<Item = String> {
        let restrictions = self.restrictions.entries.iter().map(|entry| &entry.restriction);
        restrictions.filter(|r| !r.is_over(self.now)).filter_map(|r| self.out_of_reach(r))
    }

    fn out_of_reach(&self, restriction: &Restriction) -> Option<String> {
        restriction.check_reachable(self.cluster.idle_watts()).err().map(|error| error.to_string())
    }

    fn save_restrictions(&mut self) {
        let now = self.now;
        self.restrictions.entries.retain(|entry| !entry.restriction.is_over(now));
        self.write(Write::document(Document::Restrictions, &self.restrictions));
        self.apply_restrictions();
    }

    pub(super) fn apply_restrictions(&mut self) {
        let restrictions = self.restrictions.entries.iter().map(|entry| entry.restriction.clone());
        self.notify(Event::Restrictions(restrictions.collect()));
        self.renew_orders();
    }
}
