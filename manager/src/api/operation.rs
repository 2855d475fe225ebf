//! The calls about the manager itself: its events and its config.

use ebbtide_proto::v1;
use tonic::Status;

use super::access::Caller;
use super::{Replies, Services, stream, wire};
use crate::config::Config;
use crate::engine::off_the_loop;
use crate::store::Cursor;

impl Services {
    pub(super) fn events(
        &self,
        request: v1::WatchEventsRequest,
        caller: Caller,
    ) -> Replies<v1::Event> {
        let (Self { gate, store, context, .. }, follow) = (self.clone(), request.follow);
        let (from, mut reader) = (request.from.map(wire::instant), context.journal.reader());
        stream(|sender| async move {
            let (mut cursor, mut sent) = (from.map(Cursor::from), 0);
            while let Some(next) = &mut cursor {
                gate.recheck(&caller)?;
                let events = store.events(next).await?;
                cursor = cursor.filter(|_| !events.is_empty() && !sender.is_closed());
                for event in events {
                    sent = if event.at < context.started_at { sent } else { event.sequence };
                    sender.send(Ok(wire::event(event))).await.ok();
                }
            }
            loop {
                gate.recheck(&caller)?;
                for event in reader.unread() {
                    if event.sequence > sent && Some(event.at) >= from {
                        sender.send(Ok(wire::event(event))).await.ok();
                    }
                }
                tokio::select! {
                    true = reader.wait(), if follow => {}
                    () = sender.closed(), if follow => return Ok(()),
                    else => return Ok(()),
                }
            }
        })
    }

    pub(super) async fn reload_config(&self) -> Result<v1::ReloadResponse, Status> {
        let file = self.first_config.file.clone();
        let file =
            file.ok_or_else(|| Status::failed_precondition("this manager has no config file"))?;
        let name = file.display().to_string();
        let config = off_the_loop(move || Config::load(Some(&file))).await?;
        let config = config
            .map_err(|error| wire::invalid(format!("{error}\nThe old config stays in force.")))?;
        let awaiting_restart = config.awaiting_restart(&self.first_config);
        self.context.folder.keep_config(&config);
        self.handle.apply(|state| state.reconfigure(config)).await?;
        Ok(v1::ReloadResponse { file: name, awaiting_restart })
    }
}
