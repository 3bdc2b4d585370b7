# Oarlock::shared and Oarlock::static are the library. Oarlock::headers is all that a plug-in needs.
if(TARGET Oarlock::headers)
  return()
endif()
get_filename_component(_oarlock_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
separate_arguments(_oarlock_system UNIX_COMMAND "@SYSTEM@")

add_library(Oarlock::headers INTERFACE IMPORTED)
set_target_properties(Oarlock::headers PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${_oarlock_prefix}/include")

add_library(Oarlock::shared SHARED IMPORTED)
set_target_properties(Oarlock::shared PROPERTIES
  IMPORTED_LOCATION "${_oarlock_prefix}/lib/liboarlock.so.@MAJOR@"
  IMPORTED_SONAME "liboarlock.so.@MAJOR@"
  INTERFACE_LINK_LIBRARIES Oarlock::headers)

add_library(Oarlock::static STATIC IMPORTED)
set_target_properties(Oarlock::static PROPERTIES
  IMPORTED_LOCATION "${_oarlock_prefix}/lib/liboarlock.a"
  INTERFACE_LINK_LIBRARIES "Oarlock::headers;${_oarlock_system}")

unset(_oarlock_prefix)
unset(_oarlock_system)
