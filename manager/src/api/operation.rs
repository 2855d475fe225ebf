//! The calls about the manager itself: its events and its config.

use ebbtide_proto::v1;
use tonic::Status;

use super::access::Caller;
use super::{Replies, Services, stream, wire};
use crate::config::Config;
use crate::engine::off_the_loop;

impl Services {
    pub(super) fn events(&self, follow: bool, caller: Caller) -> Replies<v1::Event> {
        let (gate, mut reader) = (self.gate.clone(), self.context.journal.reader());
        stream(|sender| async move {
            loop {
                gate.recheck(&caller)?;
                for event in reader.unread() {
                    sender.send(Ok(wire::event(event))).await.ok();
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
