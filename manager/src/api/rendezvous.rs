//! Where a job's workers learn their generation and find each other.
//!
//! It is apart from the event loop, so that forming a generation waits for no commit.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ebbtide_scheduler::JobId;
use ebbtide_scheduler::cluster::Generation;
use tokio::sync::watch;
use tonic::Status;

/// For one generation's keys and values together.
const MAX_BYTES: usize = 16 << 20;
const BYTES_FOR_AN_ENTRY: usize = 64;

#[derive(Clone, Default)]
pub struct Rendezvous(Arc<Mutex<HashMap<JobId, Room>>>);

#[derive(Default)]
struct Room {
    generation: watch::Sender<Generation>,
    board: watch::Sender<Board>,
}

#[derive(Default)]
struct Board {
    generation: u64,
    entries: HashMap<String, Vec<u8>>,
    bytes: usize,
}

impl Rendezvous {
    pub fn publish(&self, job: JobId, generation: &Generation) {
        let mut rooms = self.rooms();
        let room = rooms.entry(job).or_default();
        if room.board.borrow().generation != generation.number {
            room.board.send_replace(Board { generation: generation.number, ..Board::default() });
        }
        if *room.generation.borrow() != *generation {
            room.generation.send_replace(generation.clone());
        }
    }

    pub fn close(&self, job: JobId) {
        self.rooms().remove(&job);
    }

    pub fn generations(&self, job: JobId) -> Result<watch::Receiver<Generation>, Status> {
        self.in_room(job, |room| Ok(room.generation.subscribe()))
    }

    pub async fn get(
        &self,
        job: JobId,
        generation: u64,
        key: &str,
        wait: bool,
    ) -> Result<Option<Vec<u8>>, Status> {
        let mut board = self.in_room(job, |room| Ok(room.board.subscribe()))?;
        let is_decided =
            |b: &Board| !wait || b.generation != generation || b.entries.contains_key(key);
        let board = board.wait_for(is_decided).await.map_err(|_| replaced(generation))?;
        board.of(generation).map(|()| board.entries.get(key).cloned())
    }

    pub fn set(
        &self,
        job: JobId,
        generation: u64,
        key: String,
        value: Vec<u8>,
    ) -> Result<(), Status> {
        self.on_board(job, generation, |board| board.put(key, value))
    }

    pub fn add(
        &self,
        job: JobId,
        generation: u64,
        key: String,
        amount: i64,
    ) -> Result<i64, Status> {
        self.on_board(job, generation, |board| {
            let number = |bytes: &Vec<u8>| str::from_utf8(bytes).ok()?.parse::<i64>().ok();
            let sum = board.entries.get(&key).map_or(Some(0), number);
            let sum = sum.and_then(|sum| sum.checked_add(amount)).ok_or_else(|| {
                Status::invalid_argument("the key does not hold a number that this can be added to")
            })?;
            board.put(key, sum.to_string().into_bytes()).map(|()| sum)
        })
    }

    fn on_board<T>(
        &self,
        job: JobId,
        generation: u64,
        change: impl FnOnce(&mut Board) -> Result<T, Status>,
    ) -> Result<T, Status> {
        self.in_room(job, |room| {
            let mut result = Err(replaced(generation));
            room.board
                .send_modify(|board| result = board.of(generation).and_then(|()| change(board)));
            result
        })
    }

    fn in_room<T>(
        &self,
        job: JobId,
        visit: impl FnOnce(&Room) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let message = || format!("job {job} has ended, or is not resized in place");
        visit(self.rooms().get(&job).ok_or_else(|| Status::failed_precondition(message()))?)
    }

    fn rooms(&self) -> MutexGuard<'_, HashMap<JobId, Room>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Board {
    fn of(&self, generation: u64) -> Result<(), Status> {
        if self.generation == generation { Ok(()) } else { Err(replaced(generation)) }
    }

    fn put(&mut self, key: String, value: Vec<u8>) -> Result<(), Status> {
        let size = |value: &Vec<u8>| BYTES_FOR_AN_ENTRY + key.len() + value.len();
        let bytes = self.bytes - self.entries.get(&key).map_or(0, size) + size(&value);
        if bytes > MAX_BYTES {
            let mib = MAX_BYTES >> 20;
            let message =
                format!("the store holds {mib} MiB at most; send state between the workers");
            return Err(Status::resource_exhausted(message));
        }
        self.bytes = bytes;
        self.entries.insert(key, value);
        Ok(())
    }
}

fn replaced(generation: u64) -> Status {
    Status::aborted(format!("generation {generation} has been replaced"))
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    const JOB: JobId = JobId(1);

    fn publish(rendezvous: &Rendezvous, number: u64) {
        rendezvous.publish(JOB, &Generation { number, members: vec![1], broken: 0 });
    }

    #[tokio::test]
    async fn a_wait_ends_with_the_value_or_with_its_generation() {
        let rendezvous = Rendezvous::default();
        publish(&rendezvous, 1);
        let (value, _) = tokio::join!(rendezvous.get(JOB, 1, "a", true), async {
            rendezvous.add(JOB, 1, "a".into(), 5)
        });
        assert_eq!(value.unwrap(), Some(b"5".to_vec()));
        let (value, ()) =
            tokio::join!(rendezvous.get(JOB, 1, "b", true), async { publish(&rendezvous, 2) });
        assert_eq!(value.unwrap_err().code(), Code::Aborted);
        assert_eq!(rendezvous.get(JOB, 2, "a", false).await.unwrap(), None);
    }

    #[test]
    fn the_store_is_bounded_but_a_key_can_be_rewritten_for_ever() {
        let rendezvous = Rendezvous::default();
        publish(&rendezvous, 1);
        let set = |key: &str| rendezvous.set(JOB, 1, key.into(), vec![0; MAX_BYTES / 2]);
        (0..3).for_each(|_| set("a").unwrap());
        assert_eq!(set("b").unwrap_err().code(), Code::ResourceExhausted);
    }
}
