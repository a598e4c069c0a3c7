//! Declares a C library's functions and finds them at run time.

/// Makes a struct of function pointers with `load(&Library)`, which names the first missing symbol.
/// The caller keeps the library loaded for as long as it uses the table.
#[macro_export]
macro_rules! function_table {
    ($vis:vis struct $table:ident { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        $vis struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn load(library: &$crate::libloading::Library) -> ::std::result::Result<Self, String> {
                Ok(Self {
                    // SAFETY: the declarations are those of the library's header.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| format!("it is too old to have {}", stringify!($name)))?,)*
                })
            }
        }
    };
}
