//! Checks the address of another server, and gives the defaults for calling one.

use std::time::Duration;

use crate::base::error::{Origin, Report};

/// The name by which both Paddle's own server and Oarlock know their default service.
pub const SERVICE: &str = "baidu.paddle_serving.predictor.general_model.GeneralModelService";

/// How long another server has to answer, as in Paddle's GeneralRemoteOp.
pub const TIMEOUT: Duration = Duration::from_secs(80);

/// Reports an `address` that is not `HOST:PORT`. The host is looked up at each connection, so it need not exist yet.
pub fn check(address: &str, at: &Origin, report: &mut Report) {
    let is_host = |host: &str| !host.is_empty() && !host.contains(['/', ' ', ',']);
    let is_port = |port: &str| port.parse::<u16>().is_ok_and(|port| port > 0);
    if !address.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && is_port(port)) {
        report.error(at, format!("{address:?} is no address; write HOST:PORT, such as 127.0.0.1:9393, one at a time"));
    }
}
