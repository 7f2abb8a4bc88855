//! Lists the gRPC services, messages, fields and enum values, from a coordinator's reflection.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::field_descriptor_proto::Label;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    ServiceDescriptorProto,
};
use tonic::transport::{Channel, Endpoint};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use super::List;
use crate::harness::{Machine, Release, Store, block_on};

const PACKAGE: &str = "fleetctl.v1";
/// The message in the `status` file. No service leads to the .proto file that defines it.
const STATUS_MESSAGE: &str = "fleetctl.v1.AgentStatus";

pub fn list(machine: &Machine, release: &Release) -> List {
    let store = Store::on_sqlite(release, machine);
    let _coordinator = store.serve(machine);
    block_on(async {
        let endpoint = Endpoint::from_shared(machine.address()).unwrap();
        let channel = endpoint.connect().await.unwrap();
        let services = services(&channel).await;

        let mut list: List = services
            .iter()
            .map(|name| format!("service {name}"))
            .collect();
        for file in own_files(&channel, services).await {
            for service in &file.service {
                describe_service(service, &mut list);
            }
            describe_types("", &file.message_type, &file.enum_type, &mut list);
        }
        list
    })
}

async fn ask(channel: &Channel, question: MessageRequest) -> MessageResponse {
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(question),
    };
    let mut client = ServerReflectionClient::new(channel.clone());
    let call = client.server_reflection_info(tokio_stream::once(request));
    let mut answers = call.await.unwrap().into_inner();
    let answer = answers.message().await.unwrap().unwrap();
    answer.message_response.unwrap()
}

async fn services(channel: &Channel) -> Vec<String> {
    let answer = ask(channel, MessageRequest::ListServices(String::new())).await;
    let MessageResponse::ListServicesResponse(listed) = answer else {
        panic!("{answer:?}");
    };
    listed
        .service
        .into_iter()
        .map(|service| service.name)
        .collect()
}

/// The files of our package that define the services, and all that those import.
async fn own_files(channel: &Channel, mut symbols: Vec<String>) -> Vec<FileDescriptorProto> {
    symbols.push(STATUS_MESSAGE.into());
    let mut questions = Vec::from_iter(
        symbols
            .into_iter()
            .map(MessageRequest::FileContainingSymbol),
    );
    let mut files = BTreeMap::new();
    while let Some(question) = questions.pop() {
        let answer = ask(channel, question).await;
        let MessageResponse::FileDescriptorResponse(found) = answer else {
            panic!("{answer:?}");
        };
        for bytes in found.file_descriptor_proto {
            let file = FileDescriptorProto::decode(bytes.as_slice()).unwrap();
            if file.package() == PACKAGE && !files.contains_key(file.name()) {
                let imports = file.dependency.iter().cloned();
                questions.extend(imports.map(MessageRequest::FileByFilename));
                files.insert(file.name().to_owned(), file);
            }
        }
    }
    files.into_values().collect()
}

fn short_name(full_name: &str) -> String {
    full_name.replace(&format!(".{PACKAGE}."), "")
}

fn describe_service(service: &ServiceDescriptorProto, list: &mut List) {
    let side = |is_stream: bool, message: &str| {
        let prefix = if is_stream { "stream " } else { "" };
        format!("{prefix}{}", short_name(message))
    };
    for method in &service.method {
        let request = side(method.client_streaming(), method.input_type());
        let response = side(method.server_streaming(), method.output_type());
        let name = format!("{}.{}", service.name(), method.name());
        list.insert(format!("rpc {name}({request}) returns ({response})"));
    }
}

/// `scope` is empty at the top of a file, and otherwise the enclosing message's name and a dot.
fn describe_types(
    scope: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
    list: &mut List,
) {
    for enumeration in enums {
        let name = format!("{scope}{}", enumeration.name());
        for value in &enumeration.value {
            list.insert(format!("enum {name}.{} = {}", value.name(), value.number()));
        }
    }
    for message in messages {
        let name = format!("{scope}{}", message.name());
        list.insert(format!("message {name}"));
        for field in &message.field {
            let kind = type_of(field, message);
            list.insert(format!(
                "field {name}.{} = {} {kind}",
                field.name(),
                field.number()
            ));
        }
        describe_types(
            &format!("{name}."),
            &message.nested_type,
            &message.enum_type,
            list,
        );
    }
}

fn type_of(field: &FieldDescriptorProto, message: &DescriptorProto) -> String {
    let name = match &field.type_name {
        Some(name) => short_name(name),
        None => format!("{:?}", field.r#type()).to_lowercase(),
    };
    if field.label() == Label::Repeated {
        format!("repeated {name}")
    } else if field.proto3_optional() {
        format!("optional {name}")
    } else if let Some(index) = field.oneof_index {
        format!(
            "{name} in oneof {}",
            message.oneof_decl[index as usize].name()
        )
    } else {
        name
    }
}
