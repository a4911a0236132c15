//! The derive macro for `fabricast::Schema`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::{Attribute, Data, DeriveInput, Expr, Fields, Token, parse_macro_input, parse_quote};

/// Describes a type by the names, order and types of its fields and variants.
#[proc_macro_derive(Schema)]
pub fn derive_schema(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input)).unwrap_or_else(syn::Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> syn::Result<TokenStream> {
    let body = match &input.data {
        Data::Struct(data) => describe_fields(&data.fields),
        Data::Enum(data) => {
            let variants = data.variants.iter().map(|variant| {
                // rkyv gives the archived enum the same discriminants.
                let value = variant.discriminant.as_ref().map(|(_, value)| text_of(value));
                let label = format!("|{}{}", variant.ident.unraw(), value.unwrap_or_default());
                let fields = describe_fields(&variant.fields);
                quote!(description.text(#label); #fields)
            });
            quote!(description.text("("); #(#variants)* description.text(")");)
        }
        Data::Union(_) => {
            return Err(syn::Error::new_spanned(input, "a union cannot be a message"));
        }
    };
    for parameter in input.generics.type_params_mut() {
        parameter.bounds.push(parse_quote!(::fabricast::Schema));
    }
    let (name, (parameters, arguments, clause)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        impl #parameters ::fabricast::Schema for #name #arguments #clause {
            fn describe(description: &mut ::fabricast::Description) {
                #body
            }
        }
    })
}

fn describe_fields(fields: &Fields) -> TokenStream {
    let fields = fields.iter().map(|field| {
        let label = field.ident.as_ref().map_or(String::new(), |name| format!("{}:", name.unraw()));
        let field_type = &field.ty;
        // A wrapper decides the archived form, and the field's own type may have no schema.
        let part = match field.attrs.iter().find_map(wrapper_in) {
            Some(wrapper) => {
                let text = format!("{} as {}", text_of(field_type), text_of(&wrapper));
                quote!(text(#text))
            }
            None => quote!(part::<#field_type>()),
        };
        quote!(description.text(#label).#part.text(",");)
    });
    quote!(description.text("{"); #(#fields)* description.text("}");)
}

/// The wrapper that `#[rkyv(with = ...)]` names.
fn wrapper_in(attribute: &Attribute) -> Option<TokenStream> {
    let mut wrapper = None;
    if attribute.path().is_ident("rkyv") {
        // rkyv's own macro reports an attribute that is malformed.
        let _ = attribute.parse_nested_meta(|option| {
            if option.path.is_ident("with") {
                wrapper = Some(option.value()?.parse::<syn::Type>()?.into_token_stream());
            } else if option.input.peek(Token![=]) {
                option.value()?.parse::<Expr>()?;
            } else if option.input.peek(syn::token::Paren) {
                option.input.parse::<proc_macro2::Group>()?;
            }
            Ok(())
        });
    }
    wrapper
}

/// Source text without white space or module paths, which do not change what is archived.
fn text_of(tokens: &impl ToTokens) -> String {
    let text: String = tokens.to_token_stream().to_string().split_whitespace().collect();
    let in_path = |character: char| character.is_alphanumeric() || character == '_';
    let mut pieces: Vec<_> = text.split("::").collect();
    let last = pieces.pop().unwrap_or_default();
    pieces.into_iter().map(|piece| piece.trim_end_matches(in_path)).chain([last]).collect()
}
